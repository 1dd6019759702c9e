//! The `anthropic-version` header.

use std::fmt;
use std::str::FromStr;

use crate::ApiError;

/// A live version of the API.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum ApiVersion {
    /// `2023-06-01`: the default, because every server speaks it and it alone can set sampling.
    #[default]
    V2023_06_01,
    /// `2026-10-21`: no sampling fields, assistant documents or citations on user text.
    V2026_10_21,
}

impl ApiVersion {
    /// The header's value.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::V2023_06_01 => "2023-06-01",
            Self::V2026_10_21 => "2026-10-21",
        }
    }

    /// Reads the header of a request, which must have one.
    pub fn from_header(value: Option<&str>) -> Result<Self, ApiError> {
        value.ok_or_else(|| ApiError::invalid("anthropic-version: header is required"))?.parse()
    }
}

impl FromStr for ApiVersion {
    type Err = ApiError;

    fn from_str(text: &str) -> Result<Self, ApiError> {
        let known = [Self::V2023_06_01, Self::V2026_10_21].into_iter().find(|it| it.as_str() == text);
        known.ok_or_else(|| ApiError::invalid(format!("anthropic-version: {text:?} is not a valid version")))
    }
}

impl fmt::Display for ApiVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
