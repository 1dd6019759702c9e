//! Proves to AWS who is calling: by a bearer token, or by a signature over each attempt.

use std::time::{Duration, SystemTime};

use aws_config::Region;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_credential_types::Credentials;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use tokio::sync::{Mutex, OnceCell};

use crate::client::{bearer, secret, setting};
use crate::{Error, ErrorKind, Result};

/// Credentials are renewed this long before they expire, and this often if they never do.
const RENEWAL: Duration = Duration::from_secs(300);

/// How to authenticate with Bedrock.
#[derive(Clone)]
pub enum AwsCredentials {
    /// A Bedrock API key.
    Token(String),
    /// A fixed access key.
    Keys {
        /// The access key's id.
        id: String,
        /// The secret access key.
        secret: String,
        /// The session token of a temporary key.
        session_token: Option<String>,
    },
    /// A provider from AWS's SDK. It is asked again before what it gave expires.
    Provider(SharedCredentialsProvider),
}

pub(super) enum Auth {
    Bearer(HeaderValue),
    Signed(Signer),
}

pub(super) struct Signer {
    region: String,
    service: &'static str,
    /// Empty until the first request, if it is to be the default chain.
    provider: OnceCell<SharedCredentialsProvider>,
    /// The credentials in use, and when to renew them.
    current: Mutex<Option<(Credentials, SystemTime)>>,
}

impl Auth {
    pub fn new(credentials: Option<AwsCredentials>, region: String, service: &'static str) -> Result<Self> {
        let from_env = || setting(None, "AWS_BEARER_TOKEN_BEDROCK").map(AwsCredentials::Token);
        let provider = match credentials.or_else(from_env) {
            Some(AwsCredentials::Token(token)) => return Ok(Self::Bearer(bearer(&token)?)),
            Some(AwsCredentials::Keys { id, secret, session_token }) => Some(SharedCredentialsProvider::new(
                Credentials::new(id, secret, session_token, None, "given"),
            )),
            Some(AwsCredentials::Provider(provider)) => Some(provider),
            None => None,
        };
        let provider = OnceCell::new_with(provider);
        Ok(Self::Signed(Signer { region, service, provider, current: Mutex::default() }))
    }

    /// The last change to `request`, since a signature covers its bytes.
    pub async fn authorize(&self, request: &mut reqwest::Request) -> Result<()> {
        match self {
            Self::Bearer(token) => drop(request.headers_mut().insert(AUTHORIZATION, token.clone())),
            Self::Signed(signer) => signer.sign(request, signer.credentials().await?, SystemTime::now())?,
        }
        Ok(())
    }
}

impl Signer {
    /// Requests that arrive during a renewal wait for it, so that the source is asked once.
    async fn credentials(&self) -> Result<Credentials> {
        let mut current = self.current.lock().await;
        let now = SystemTime::now();
        if let Some((credentials, _)) = current.as_ref().filter(|(_, renew_at)| now < *renew_at) {
            return Ok(credentials.clone());
        }
        let default_chain = || async {
            let chain = DefaultCredentialsChain::builder().region(Region::new(self.region.clone()));
            SharedCredentialsProvider::new(chain.build().await)
        };
        match self.provider.get_or_init(default_chain).await.provide_credentials().await {
            Ok(fresh) => {
                let renew_at = fresh.expiry().map_or(now + RENEWAL, |expiry| expiry - RENEWAL);
                *current = Some((fresh.clone(), renew_at));
                Ok(fresh)
            }
            Err(cause) => {
                let old = current.as_ref().map(|(credentials, _)| credentials.clone());
                let still_good = old.filter(|old| old.expiry().is_none_or(|expiry| now < expiry));
                still_good
                    .ok_or_else(|| Error::new(ErrorKind::Setup, "cannot get AWS credentials").because(cause))
            }
        }
    }

    fn sign(&self, request: &mut reqwest::Request, credentials: Credentials, now: SystemTime) -> Result<()> {
        let identity = credentials.into();
        let scope = SigningParams::builder().identity(&identity).region(&self.region).name(self.service);
        let scope = scope.time(now).settings(SigningSettings::default()).build().map_err(unsigned)?;
        // AWS wants its own headers signed. A proxy on the way may change any other.
        let covered = request.headers().iter().filter_map(|(name, value)| {
            let is_covered = name == CONTENT_TYPE || name.as_str().starts_with("x-amz");
            Some((name.as_str(), value.to_str().ok().filter(|_| is_covered)?))
        });
        let body = SignableBody::Bytes(request.body().and_then(reqwest::Body::as_bytes).unwrap_or_default());
        let signable =
            SignableRequest::new("POST", request.url().as_str(), covered, body).map_err(unsigned)?;
        let (instructions, _) = sign(signable, &scope.into()).map_err(unsigned)?.into_parts();
        for header in instructions.into_parts().0 {
            request.headers_mut().insert(header.name(), secret(header.name(), header.value())?);
        }
        Ok(())
    }
}

fn unsigned(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    Error::new(ErrorKind::Setup, "cannot sign the request for AWS").because(cause)
}
