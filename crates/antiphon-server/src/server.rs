//! Puts a backend, its names and its keys together into a server.

use std::io;
use std::net::SocketAddr;
use std::num::NonZeroU16;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use antiphon_protocol::{Ledger, ModelTable, Prices};
use axum::{Extension, Router};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::access::Access;
use crate::batches::{self, Batches};
use crate::catalog::Catalog;
use crate::documents::Documents;
use crate::inspector::{Inspection, Inspector};
use crate::limits::Limiter;
use crate::metrics::Metrics;
use crate::storage::Storage;
use crate::usage::{Meter, PriceList};
use crate::{Database, Keys, files, listen, routes};

/// The Messages API on a backend, a relay or a [`Catalog`] of them.
/// [`serve`](Self::serve) it, or mount its [`router`](Self::router).
pub struct Server {
    pub(crate) access: Access,
    pub(crate) batches: Batches,
    pub(crate) catalog: Catalog,
    pub(crate) database: Database,
    pub(crate) inspector: Inspector,
    pub(crate) documents: Documents,
    pub(crate) storage: Storage,
    pub(crate) limiter: Limiter,
    pub(crate) metrics: Metrics,
    pub(crate) prices: PriceList,
    pub(crate) usage: Meter,
    pub(crate) max_connections: usize,
    ledger: Mutex<Ledger>,
    /// Cancelled to end running replies with an error.
    pub(crate) interrupt: CancellationToken,
    /// Cancelled to end the background work in `tasks`.
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Server {
    /// A server with no keys, which therefore answers only programs on this machine.
    pub fn new(catalog: impl Into<Catalog>) -> Self {
        Self {
            access: Access::default(),
            batches: Batches::default(),
            catalog: catalog.into(),
            database: Database::temporary(),
            inspector: Inspector::new(Inspection::default()),
            documents: Documents::default(),
            storage: Storage::default(),
            limiter: Limiter::default(),
            metrics: Metrics::default(),
            prices: PriceList::default(),
            usage: Meter::default(),
            max_connections: listen::MAX_CONNECTIONS,
            ledger: Mutex::default(),
            interrupt: CancellationToken::new(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    /// Adds a name for the default model.
    #[must_use]
    pub fn alias(mut self, name: impl Into<String>) -> Self {
        self.catalog.alias(name.into());
        self
    }

    /// Adds an admin key without limits, in a workspace of its own. From the first key on, every request
    /// needs one.
    #[must_use]
    pub fn api_key(mut self, key: &str) -> Self {
        self.access.add_key(key);
        self
    }

    /// Accepts these keys too, as they are made and revoked, and shares their limits if they are in Redis.
    #[must_use]
    pub fn keys(mut self, keys: Keys) -> Self {
        self.limiter.shared = keys.shared().cloned();
        self.access.stored = Some(keys);
        self
    }

    /// Keeps usage, batches and files here. Otherwise usage is not recorded, and the rest is temporary.
    #[must_use]
    pub fn database(mut self, database: Database) -> Self {
        self.usage.database = Some(database.clone());
        Self { database, ..self }
    }

    /// Sets how many items of batches are answered at once. The default is 16.
    #[must_use]
    pub fn batch_concurrency(self, items: NonZeroU16) -> Self {
        Self { batches: Batches::new(items), ..self }
    }

    /// Sets the bytes of files and unfinished batches that one workspace may store. The default is 10 GiB.
    #[must_use]
    pub fn storage_quota(mut self, bytes: u64) -> Self {
        self.storage.quota = bytes;
        self
    }

    /// Sets what a model costs, in the usage table and the metrics. Claude models have prices already.
    #[must_use]
    pub fn price(mut self, model: impl Into<String>, prices: Prices) -> Self {
        self.prices.given.insert(model.into(), prices);
        self
    }

    /// Takes the prices of Claude models from this table instead of the built-in one.
    #[must_use]
    pub fn price_table(mut self, table: ModelTable) -> Self {
        self.prices.table = Some(table);
        self
    }

    /// Answers 529 on connections beyond this many. The default is 10,000, for which the process needs
    /// twice as many file descriptors if it has upstreams.
    #[must_use]
    pub fn max_connections(self, max_connections: usize) -> Self {
        Self { max_connections, ..self }
    }

    /// Sets what the page at `/inspector` keeps of each request, or turns it off.
    #[must_use]
    pub fn inspector(self, keeps: Inspection) -> Self {
        Self { inspector: Inspector::new(keeps), ..self }
    }

    /// The id of the model that answers when no other is asked for.
    pub fn default_model(&self) -> Option<String> {
        self.catalog.default_model()
    }

    /// Every route with its guards. Sockets, timeouts and shutdown are then the caller's.
    ///
    /// # Panics
    /// Outside a Tokio runtime, since it starts background work, which ends when the router is dropped.
    pub fn router(self) -> Router {
        let server = self.start();
        let owner = Arc::new(server.closing.clone().drop_guard());
        routes::router(server).layer(Extension(owner))
    }

    /// Serves until `stop` resolves. Running replies then get three seconds before they end with an
    /// `overloaded_error`, usage is written, and last of all the backend shuts down.
    ///
    /// # Errors
    /// A server without keys refuses a listener that is not on loopback.
    pub async fn serve(self, listener: TcpListener, stop: impl Future<Output = ()>) -> io::Result<()> {
        check_exposure(listener.local_addr()?, self.access.has_keys())?;
        let server = self.start();
        let owner = server.closing.clone().drop_guard();
        listen::serve(listener, routes::router(server.clone()), stop, &server).await;
        drop(owner);
        server.tasks.close();
        server.tasks.wait().await;
        server.usage.flush().await;
        Ok(tokio::task::spawn_blocking(move || server.catalog.shutdown()).await?)
    }

    /// Starts all that runs beside the requests.
    fn start(self) -> Arc<Self> {
        let server = Arc::new(self);
        server.spawn(batches::supervise(server.clone()));
        server.spawn(files::keep_tidy(server.clone()));
        if let Some(keys) = &server.access.stored {
            server.spawn(keys.clone().follow());
        }
        if server.usage.database.is_some() {
            server.tasks.spawn(server.usage.clone().flush_until(server.closing.clone()));
        }
        server
    }

    /// Runs background work, which is dropped when the server stops, before usage is written.
    pub(crate) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(self.closing.clone().run_until_cancelled_owned(work));
    }

    /// Whether the operator, an upstream's list or the table of Claude models has named this model.
    pub(crate) fn knows(&self, model: &str) -> bool {
        self.catalog.knows(model) || self.prices.of(model).is_some()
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
