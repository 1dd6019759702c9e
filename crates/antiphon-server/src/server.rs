//! Puts a backend, its names and its keys together into a server.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use antiphon_protocol::Ledger;
use axum::Router;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::access::Access;
use crate::backend::Backend;
use crate::catalog::Catalog;
use crate::{listen, routes};

/// The Messages API on a backend. [`serve`](Self::serve) it, or mount its [`router`](Self::router).
pub struct Server {
    pub(crate) access: Access,
    pub(crate) catalog: Catalog,
    ledger: Mutex<Ledger>,
    /// Cancelled to end running replies with an error.
    pub(crate) interrupt: CancellationToken,
}

impl Server {
    /// A server with no keys, which therefore answers only programs on this machine.
    pub fn new(backend: impl Backend) -> Self {
        Self {
            access: Access::default(),
            catalog: Catalog::new(Arc::new(backend)),
            ledger: Mutex::default(),
            interrupt: CancellationToken::new(),
        }
    }

    /// Adds a name for the default model.
    #[must_use]
    pub fn alias(mut self, name: impl Into<String>) -> Self {
        self.catalog.alias(name.into());
        self
    }

    /// Adds a key. From the first one on, every request needs one. Keys do not share cached prompts.
    #[must_use]
    pub fn api_key(mut self, key: &str) -> Self {
        self.access.add_key(key);
        self
    }

    /// The id of the model that answers when no other is asked for.
    pub fn default_model(&self) -> Option<&str> {
        self.catalog.models().first().map(|model| model.id())
    }

    /// Every route with its guards. Sockets, timeouts and shutdown are then the caller's.
    pub fn router(self) -> Router {
        routes::router(Arc::new(self))
    }

    /// Serves until `stop` resolves. Running replies then get three seconds before they end with an
    /// `overloaded_error`, and last of all the backend shuts down.
    ///
    /// # Errors
    /// A server without keys refuses a listener that is not on loopback.
    pub async fn serve(self, listener: TcpListener, stop: impl Future<Output = ()>) -> io::Result<()> {
        check_exposure(listener.local_addr()?, self.access.has_keys())?;
        let server = Arc::new(self);
        listen::serve(listener, routes::router(server.clone()), stop, &server.interrupt).await;
        Ok(tokio::task::spawn_blocking(move || server.catalog.backend().shutdown()).await?)
    }

    pub(crate) fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Refuses to open a server without keys to the network. [`Server::serve`] does this too, but by then a
/// model has been loaded.
pub fn check_exposure(address: SocketAddr, has_keys: bool) -> io::Result<()> {
    if has_keys || address.ip().to_canonical().is_loopback() {
        return Ok(());
    }
    let message = format!("other machines can reach {}, so the server needs an API key", address.ip());
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
}
