//! Walks a list, page by page, in either of the API's two styles.

use reqwest::Url;
use serde::de::DeserializeOwned;

use crate::client::Outgoing;
use crate::{Client, Error, ErrorKind, Result};

const MAX_PAGE_SIZE: u16 = 1000;

/// The items of a list, newest first. A page is fetched when the last one is used up.
///
/// ```no_run
/// # async fn example(client: antiphon_client::Client) -> antiphon_client::Result<()> {
/// let mut files = client.files().list().page_size(100);
/// while let Some(file) = files.next().await? {
///     println!("{}", file.id);
/// }
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a listing fetches nothing until it is read"]
pub struct Listing<T> {
    client: Client,
    url: Url,
    page_size: u16,
    page: std::vec::IntoIter<T>,
    next: Cursor,
}

#[derive(Debug, PartialEq)]
enum Cursor {
    Start,
    /// A query parameter and its value.
    At(&'static str, String),
    End,
}

/// A page in either style. Which one files come in depends on a beta header.
#[derive(serde::Deserialize)]
struct AnyPage<T> {
    data: Vec<T>,
    has_more: Option<bool>,
    last_id: Option<String>,
    next_page: Option<String>,
}

impl<T: DeserializeOwned> Listing<T> {
    pub(crate) fn new(client: &Client, path: &[&str]) -> Self {
        let (url, page) = (client.url(path), Vec::new().into_iter());
        Self { client: client.clone(), url, page_size: MAX_PAGE_SIZE, page, next: Cursor::Start }
    }

    /// How many items to fetch at a time. The default is the API's largest page, 1,000.
    pub fn page_size(self, page_size: u16) -> Self {
        Self { page_size, ..self }
    }

    /// The next item, or `None` after the last. After an error, the same page is asked for again.
    pub async fn next(&mut self) -> Result<Option<T>> {
        while self.page.len() == 0 && self.next != Cursor::End {
            self.turn_page().await?;
        }
        Ok(self.page.next())
    }

    /// All the items that are left.
    pub async fn all(mut self) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while let Some(item) = self.next().await? {
            items.push(item);
        }
        Ok(items)
    }

    async fn turn_page(&mut self) -> Result<()> {
        let mut url = self.url.clone();
        url.query_pairs_mut().append_pair("limit", &self.page_size.to_string());
        if let Cursor::At(name, value) = &self.next {
            url.query_pairs_mut().append_pair(name, value);
        }
        let page: AnyPage<T> = self.client.json(Outgoing::get(url)).await?;
        let next = match (page.next_page.filter(|it| !it.is_empty()), page.has_more) {
            (Some(token), _) => Some(Cursor::At("page", token)),
            (None, Some(true)) => page.last_id.map(|id| Cursor::At("after_id", id)),
            (None, _) => Some(Cursor::End),
        };
        let stuck = || Error::new(ErrorKind::Malformed, "the server's list does not advance");
        self.next = next.filter(|next| *next != self.next).ok_or_else(stuck)?;
        self.page = page.data.into_iter();
        Ok(())
    }
}
