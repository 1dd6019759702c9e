//! The Files API: content that is uploaded once, and named in any number of requests.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use antiphon_protocol::{DeletedFile, FileInfo};
use bytes::Bytes;

use crate::attachment::binary_media_type;
use crate::client::{Outgoing, secret};
use crate::payload::{Payload, Piece};
use crate::{Body, Client, Error, ErrorKind, Listing, Result};

/// A client's files.
///
/// ```no_run
/// use antiphon_client::protocol::Source;
/// use antiphon_client::{Block, Upload};
///
/// # async fn example(client: antiphon_client::Client) -> antiphon_client::Result<()> {
/// let file = client.files().upload(Upload::open("report.pdf")?).await?;
/// let call = client.model("claude-sonnet-5-6").ask("Sum it up");
/// println!("{}", call.attach(Block::document(Source::file(file.id))).await?);
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Files<'a>(pub(crate) &'a Client);

impl Files<'_> {
    /// Stores a file. It is not retried where that could store it twice.
    pub async fn upload(self, upload: Upload) -> Result<FileInfo> {
        self.0.json(Outgoing::post(self.0.url(&["files"]), upload.into_form()?).at_most_once()).await
    }

    /// What is known of a file.
    pub async fn get(self, id: &str) -> Result<FileInfo> {
        self.0.json(Outgoing::get(self.0.url(&["files", id]))).await
    }

    /// The workspace's files.
    pub fn list(self) -> Listing<FileInfo> {
        Listing::new(self.0, &["files"])
    }

    /// The content of a file that is `downloadable`.
    pub async fn download(self, id: &str) -> Result<Body> {
        let outgoing = Outgoing::get(self.0.url(&["files", id, "content"])).streamed();
        self.0.exchange(outgoing, |response| async { Ok(response.body) }).await
    }

    /// Removes a file.
    pub async fn delete(self, id: &str) -> Result<DeletedFile> {
        self.0.json(Outgoing::delete(self.0.url(&["files", id]))).await
    }
}

/// A file to be stored. Unless it is told, it takes its media type from its first bytes:
/// an image's, a PDF's, `text/plain` or `application/octet-stream`.
#[must_use = "give it to `Files::upload`"]
pub struct Upload {
    name: String,
    media_type: String,
    expires_in: Option<Duration>,
    content: Piece,
}

impl Upload {
    /// Bytes in memory.
    pub fn new(name: impl Into<String>, content: impl Into<Bytes>) -> Self {
        let content = content.into();
        Self::starting_with(&content.clone(), name.into(), Piece::Bytes(content))
    }

    /// A file on disk, which is read as it is sent.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let opened = File::open(path).and_then(Piece::file);
        opened.and_then(|content| Ok(Self::starting_with(&content.chunk_at(0)?, name, content))).map_err(
            |cause| Error::new(ErrorKind::Setup, format!("cannot read {}", path.display())).because(cause),
        )
    }

    /// States the media type, such as `text/csv`.
    pub fn media_type(self, media_type: impl Into<String>) -> Self {
        Self { media_type: media_type.into(), ..self }
    }

    /// Has the server remove it after this long: from an hour to 90 days.
    pub fn expires_in(self, lifetime: Duration) -> Self {
        Self { expires_in: Some(lifetime), ..self }
    }

    fn starting_with(head: &[u8], name: String, content: Piece) -> Self {
        // The head may end inside a character.
        let is_text = || str::from_utf8(head).err().is_none_or(|fault| fault.error_len().is_none());
        let other = || if is_text() { "text/plain" } else { "application/octet-stream" };
        Self {
            name,
            media_type: binary_media_type(head).unwrap_or_else(other).into(),
            expires_in: None,
            content,
        }
    }

    /// reqwest's own forms would add crates to every build, and cannot be sent twice.
    fn into_form(self) -> Result<Payload> {
        let Self { name, media_type, expires_in, content } = self;
        let boundary: String = std::iter::repeat_with(fastrand::alphanumeric).take(32).collect();
        let field = |name| format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"");
        let expiry =
            expires_in.map(|it| format!("{}\r\n\r\n{}\r\n", field("expires_in_seconds"), it.as_secs()));
        let head = format!(
            "{}{}; filename=\"{}\"\r\nContent-Type: {}\r\n\r\n",
            expiry.unwrap_or_default(),
            field("file"),
            escape(&name).replace('"', "%22"),
            escape(&media_type),
        );
        let tail = format!("\r\n--{boundary}--\r\n");
        Ok(Payload::Pieces {
            media_type: secret("content-type", &format!("multipart/form-data; boundary={boundary}"))?,
            pieces: vec![Piece::Bytes(head.into()), content, Piece::Bytes(tail.into())],
        })
    }
}

/// Keeps text within its header, the way that browsers do.
fn escape(text: &str) -> String {
    text.replace('\r', "%0D").replace('\n', "%0A").replace('\\', "%5C")
}
