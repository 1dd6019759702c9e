//! One place that answers requests, and the watch that is kept on it if it is on another machine.

use std::sync::Arc;
use std::time::Duration;

use antiphon_protocol::{ApiError, ErrorKind};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::health::Health;
use super::names::Names;
use crate::backend::Backend;
use crate::{Model, OpenAi, OpenAiSettings, Relay};

const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBE_INTERVAL_IN_DOUBT: Duration = Duration::from_secs(1);
/// A busy engine may miss a probe or two, and leaving it would cost every conversation its cache.
const MISSED_PROBES: u32 = 3;
/// How often a healthy upstream is asked again what it serves.
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);

/// A backend or a relay, as a member of a [`Catalog`](crate::Catalog).
#[must_use]
pub struct Source {
    kind: Kind,
    pub(crate) names: Names,
    pub(crate) standby: bool,
    pub(crate) health: Arc<Health>,
}

enum Kind {
    /// Empty until the backend has been reached.
    Backend(watch::Receiver<Option<Arc<Stock>>>),
    Relay(Box<Relay>),
}

/// A backend, and the models that it had when it was last asked.
pub(crate) struct Stock {
    pub backend: Arc<dyn Backend>,
    pub models: Vec<Arc<Model>>,
}

/// A source that serves the model of some request.
pub(crate) struct Target<'a> {
    /// Its place in the catalog.
    pub index: usize,
    pub source: &'a Source,
    pub via: Via<'a>,
}

/// The way to a model, and the model as that source knows it.
pub(crate) enum Via<'a> {
    Backend(Arc<dyn Backend>, Arc<Model>),
    Relay(&'a Relay, String),
}

impl<B: Backend> From<B> for Source {
    fn from(backend: B) -> Self {
        let stock = Stock::of(backend);
        let name = stock.models.first().map_or_default(|model| model.id().to_owned());
        Self::new(Kind::Backend(watch::channel(Some(stock)).1), name)
    }
}

impl From<Relay> for Source {
    fn from(relay: Relay) -> Self {
        let name = relay.name();
        Self::new(Kind::Relay(Box::new(relay)), name)
    }
}

impl Source {
    /// A backend on another machine, which the log calls `name`. It need not be up yet. For as long as
    /// the source lives it is probed, and `connect` is called again to learn what it serves by then.
    ///
    /// # Errors
    /// The first `connect` failed with an `invalid_request_error`, so the settings are at fault.
    pub async fn remote<B: Backend, F: Future<Output = Result<B, ApiError>> + Send + 'static>(
        name: impl Into<String>,
        connect: impl Fn() -> F + Send + Sync + 'static,
    ) -> Result<Self, ApiError> {
        let (stock, receiver) = watch::channel(None);
        let source = Self::new(Kind::Backend(receiver), name.into());
        match connect().await {
            Ok(backend) => _ = stock.send_replace(Some(Stock::of(backend))),
            Err(error) if error.kind == ErrorKind::InvalidRequest => return Err(error),
            Err(error) => source.health.mark_down(&error),
        }
        let health = source.health.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = stock.closed() => {}
                () = keep_watch(&stock, &health, connect) => {}
            }
        });
        Ok(source)
    }

    /// An [`OpenAi`] backend as a [`remote`](Self::remote) source.
    pub async fn openai(url: &str, settings: OpenAiSettings) -> Result<Self, ApiError> {
        let owned = url.to_owned();
        let connect = move || {
            let (url, settings) = (owned.clone(), settings.clone());
            async move { OpenAi::connect(&url, settings).await }
        };
        Self::remote(name_of(url), connect).await
    }

    /// Serves the source's model `id` as `name`. From the first call on, it serves no others. If both end
    /// in `*`, that stands for the same text.
    pub fn model(mut self, name: impl Into<String>, id: impl Into<String>) -> Self {
        self.names.add(name.into(), id.into());
        self
    }

    /// Keeps the source for when the other replicas of a model are down or refuse a request.
    pub fn standby(self) -> Self {
        Self { standby: true, ..self }
    }

    fn new(kind: Kind, name: String) -> Self {
        Self { kind, names: Names::default(), standby: false, health: Arc::new(Health::new(name)) }
    }

    pub(crate) fn stock(&self) -> Option<Arc<Stock>> {
        match &self.kind {
            Kind::Backend(stock) => stock.borrow().clone(),
            Kind::Relay(_) => None,
        }
    }

    pub(crate) fn relay(&self) -> Option<&Relay> {
        match &self.kind {
            Kind::Backend(_) => None,
            Kind::Relay(relay) => Some(relay),
        }
    }

    /// Whether it has yet to say what it serves.
    pub(crate) fn is_awaited(&self) -> bool {
        matches!(&self.kind, Kind::Backend(stock) if stock.borrow().is_none())
    }

    /// The way to the model that callers know as `name`. A relay is taken to have any model.
    pub(crate) fn way_to(&self, name: &str) -> Option<Via<'_>> {
        let id = self.names.theirs(name)?;
        if let Some(relay) = self.relay() {
            return (!self.names.is_everything() || relay.may_have(&id)).then_some(Via::Relay(relay, id));
        }
        let stock = self.stock()?;
        let model = stock.models.iter().find(|model| model.id() == id || model.aliases.contains(&id))?;
        Some(Via::Backend(stock.backend.clone(), model.clone()))
    }
}

impl Stock {
    fn of(backend: impl Backend) -> Arc<Self> {
        let models = backend.models().into_iter().map(Arc::new).collect();
        Arc::new(Self { backend: Arc::new(backend), models })
    }
}

/// What the log calls the upstream at `url`, which may hold a password.
pub(crate) fn name_of(url: &str) -> String {
    let bare = |url: reqwest::Url| {
        format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'))
    };
    url.parse().map_or_default(bare)
}

async fn keep_watch<B: Backend, F: Future<Output = Result<B, ApiError>>>(
    stock: &watch::Sender<Option<Arc<Stock>>>,
    health: &Health,
    connect: impl Fn() -> F,
) {
    let (mut missed, mut connected) = (0, Instant::now());
    loop {
        sleep(if missed == 0 && health.is_up() { PROBE_INTERVAL } else { PROBE_INTERVAL_IN_DOUBT }).await;
        // An engine that was away may have come back with other weights.
        let is_current = missed == 0 && health.is_up() && connected.elapsed() < REFRESH_INTERVAL;
        let current = stock.borrow().clone().filter(|_| is_current);
        let outcome = match current {
            Some(current) => current.backend.probe().await.map_err(|refusal| refusal.error),
            None => connect().await.map(|backend| {
                stock.send_replace(Some(Stock::of(backend)));
                connected = Instant::now();
            }),
        };
        let Err(error) = outcome else {
            missed = 0;
            health.mark_up();
            continue;
        };
        missed += 1;
        if missed >= MISSED_PROBES || !health.is_up() {
            health.mark_down(&error);
        }
        if missed >= MISSED_PROBES {
            health.mark_lost();
        }
    }
}
