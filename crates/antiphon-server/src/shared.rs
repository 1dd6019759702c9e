//! The connection to the Redis or Valkey that several servers share.
//!
//! The first command that fails or is late closes it. From then on every command fails at once, so an
//! outage costs requests no time, until [`Shared::reconnect`] succeeds in the background.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, IntoConnectionInfo, RedisError, RedisResult};
use rustls::crypto::{CryptoProvider, ring};

use crate::StoreError;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The most that a request waits for the store.
const RESPONSE_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct Shared {
    client: Client,
    address: String,
    link: Mutex<Link>,
}

enum Link {
    Untried,
    Up(MultiplexedConnection),
    Down(String),
}

impl Shared {
    /// Only reads the URL, which is never quoted: it may hold a password.
    pub fn new(url: &str) -> Result<Self, StoreError> {
        let invalid = |_| StoreError::Redis("the URL must be like redis://:PASSWORD@HOST:6379/0".into());
        let info = url.into_connection_info().map_err(invalid)?;
        if matches!(info.addr(), ConnectionAddr::TcpTls { .. }) && CryptoProvider::get_default().is_none() {
            // The client takes no provider but the process's, and panics without one.
            #[allow(deprecated, reason = "ring lacks post-quantum key exchange, which the manual explains")]
            let _ = ring::default_provider().install_default();
        }
        let address = format!("{}/{}", info.addr(), info.redis_settings().db());
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        let client = Client::open(info.set_tcp_settings(tcp)).map_err(invalid)?;
        Ok(Self { client, address, link: Mutex::new(Link::Untried) })
    }

    /// Host, port and database number.
    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn is_up(&self) -> bool {
        matches!(*self.link(), Link::Up(_))
    }

    pub async fn reconnect(&self) {
        if self.is_up() {
            return;
        }
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(CONNECT_TIMEOUT))
            .set_response_timeout(Some(RESPONSE_TIMEOUT));
        let connect = async {
            let mut connection = self.client.get_multiplexed_async_connection_with_config(&config).await?;
            // A store that is still loading, or that wants a password, accepts connections too.
            redis::cmd("PING").exec_async(&mut connection).await.map(|()| connection)
        };
        match connect.await {
            Ok(connection) => {
                tracing::info!("keys and rate limits are shared through Redis at {}", self.address);
                *self.link() = Link::Up(connection);
            }
            Err(error) => drop(self.close(&error)),
        }
    }

    pub async fn run<T, F: Future<Output = RedisResult<T>>>(
        &self,
        command: impl FnOnce(MultiplexedConnection) -> F,
    ) -> Result<T, StoreError> {
        let connection = match &*self.link() {
            Link::Up(connection) => connection.clone(),
            Link::Down(cause) => return Err(StoreError::Redis(cause.clone())),
            Link::Untried => return Err(StoreError::Redis("not connected yet".into())),
        };
        command(connection).await.map_err(|error| self.close(&error))
    }

    fn close(&self, error: &RedisError) -> StoreError {
        let cause = format!("cannot use {}: {error}", self.address);
        if !matches!(std::mem::replace(&mut *self.link(), Link::Down(cause.clone())), Link::Down(_)) {
            tracing::warn!(
                "Redis: {cause}. Until it is back, this server applies the last known keys alone."
            );
        }
        StoreError::Redis(cause)
    }

    fn link(&self) -> MutexGuard<'_, Link> {
        self.link.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
