//! The Files API.

use crate::Extra;

record! {
    /// A stored file. Times are in RFC 3339.
    pub struct FileInfo = "file" {
        /// What a source's `file_id` says.
        pub id: String,
        /// Its length.
        pub size_bytes: u64,
        /// When it was stored.
        pub created_at: String,
        /// The name that it was uploaded under.
        pub filename: String,
        /// Such as `application/pdf`.
        pub mime_type: String,
        /// Whether its content can be fetched. At the hosted API only a tool's output can.
        pub downloadable: Option<bool>,
        /// When it will be removed.
        pub expires_at: Option<String>,
    }
}

record! {
    /// The answer to deleting a file.
    pub struct DeletedFile = "file_deleted" {
        /// The file that is gone.
        pub id: String,
    }
}

record! {
    /// One page of a list that is walked with `page`, as files are without their old beta header.
    pub struct CursorPage<T> {
        /// The items.
        pub data: Vec<T>,
        /// The `page` that follows, if there is one.
        pub next_page: Option<String>,
    }
}

impl FileInfo {
    /// An upload that does not expire. Like the API's, it writes its idle fields as `null`.
    pub fn new(
        id: impl Into<String>,
        filename: impl Into<String>,
        mime_type: impl Into<String>,
        size_bytes: u64,
        created_at: impl Into<String>,
    ) -> Self {
        Self {
            id: id.into(),
            size_bytes,
            created_at: created_at.into(),
            filename: filename.into(),
            mime_type: mime_type.into(),
            downloadable: Some(false),
            expires_at: None,
            extra: Extra::with_nulls(),
        }
    }
}

impl DeletedFile {
    /// The answer for the file `id`.
    pub fn new(id: impl Into<String>) -> Self {
        Self { id: id.into(), extra: Extra::default() }
    }
}

impl<T> CursorPage<T> {
    /// A page that writes `next_page` as `null` when it is the last.
    pub fn new(data: Vec<T>, next_page: Option<String>) -> Self {
        Self { data, next_page, extra: Extra::with_nulls() }
    }
}
