//! Who answers: a server of the Messages API itself, or a cloud that wants requests its own way.

use crate::transport::Link;
use crate::{RawResponse, Result};

pub(crate) const VERSION: &str = "anthropic-version";
pub(crate) const BETA: &str = "anthropic-beta";

pub(crate) enum Platform {
    Direct,
    #[cfg(feature = "bedrock")]
    Bedrock(Box<crate::cloud::bedrock::Endpoint>),
    #[cfg(feature = "vertex")]
    Vertex(Box<crate::cloud::vertex::Endpoint>),
}

impl Platform {
    /// Makes one attempt. Both the request and the answer are in Anthropic's format.
    pub async fn send(&self, link: Link<'_>, request: reqwest::Request) -> Result<RawResponse> {
        match self {
            Self::Direct => link.send(request).await,
            // Boxed, so that a direct call's future does not grow with these features.
            #[cfg(feature = "bedrock")]
            Self::Bedrock(endpoint) => Box::pin(endpoint.send(link, request)).await,
            #[cfg(feature = "vertex")]
            Self::Vertex(endpoint) => Box::pin(endpoint.send(link, request)).await,
        }
    }
}
