//! The Models API, and the pages that lists come in.

use serde_json::Value;

use crate::Extra;

record! {
    /// A model as `/v1/models` describes it.
    pub struct ModelInfo = "model" {
        /// What a request's `model` says.
        pub id: String,
        /// A name for people.
        pub display_name: String,
        /// When it was released, in RFC 3339.
        pub created_at: String,
        /// `haiku`, `sonnet`, `opus` and so on.
        pub line: Option<String>,
        /// The context window.
        pub max_input_tokens: Option<u64>,
        /// The largest `max_tokens`.
        pub max_tokens: Option<u64>,
        /// `active`, `deprecated` or `retired`.
        pub lifecycle: Option<String>,
        /// When it was deprecated.
        pub deprecated_at: Option<String>,
        /// When it stops answering.
        pub retires_at: Option<String>,
        /// A tree of `{"supported": bool}`.
        pub capabilities: Option<Value>,
    }
}

record! {
    /// One page of a list that is walked with `after_id` and `before_id`.
    pub struct Page<T> {
        /// The items.
        pub data: Vec<T>,
        /// Whether there are more in the direction asked for.
        pub has_more: bool,
        /// The `before_id` of the previous page.
        pub first_id: Option<String>,
        /// The `after_id` of the next page.
        pub last_id: Option<String>,
    }
}

impl ModelInfo {
    /// An active model. Like the API's, it writes its idle fields as `null`.
    pub fn new(
        id: impl Into<String>,
        display_name: impl Into<String>,
        created_at: impl Into<String>,
    ) -> Self {
        Self {
            id: id.into(),
            display_name: display_name.into(),
            created_at: created_at.into(),
            line: None,
            max_input_tokens: None,
            max_tokens: None,
            lifecycle: Some("active".into()),
            deprecated_at: None,
            retires_at: None,
            capabilities: None,
            extra: Extra::with_nulls(),
        }
    }
}

impl<T> Page<T> {
    /// A page whose cursors are the ids of its first and last items.
    pub fn new(data: Vec<T>, has_more: bool, id: impl Fn(&T) -> &str) -> Self {
        let [first_id, last_id] = [data.first(), data.last()].map(|item| item.map(|it| id(it).to_owned()));
        Self { data, has_more, first_id, last_id, extra: Extra::with_nulls() }
    }
}
