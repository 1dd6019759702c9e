//! Which models a name stands for, and which sources serve each of them.

use std::collections::HashSet;
use std::sync::Arc;

use antiphon_protocol::{ApiError, ModelInfo};
use axum::Router;

use crate::fleet::names::{closest, is_pattern};
use crate::fleet::{Balancer, Target, Via};
use crate::log::clip;
use crate::{Relay, Source};

/// Everything that a server serves. Sources that have a model of the same name are its replicas.
///
/// ```no_run
/// # use antiphon_server::{Catalog, OpenAiSettings, Server, Source};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let mut catalog = Catalog::default().route("claude-*", ["big", "small"]);
/// for url in ["http://gpu-1:8000/v1", "http://gpu-2:8000/v1"] {
///     catalog = catalog.source(Source::openai(url, OpenAiSettings::default()).await?);
/// }
/// let router = Server::new(catalog).router();
/// # Ok(()) }
/// ```
#[derive(Default)]
#[must_use]
pub struct Catalog {
    sources: Vec<Source>,
    routes: Vec<(String, Vec<String>)>,
    /// More names for the default model.
    aliases: Vec<String>,
    pub(crate) balancer: Balancer,
}

/// A model that may answer a request.
pub(crate) struct Choice<'a> {
    pub id: String,
    /// The other names that the settings give it, by which a key may be allowed to use it.
    pub aliases: Vec<String>,
    pub targets: Vec<Target<'a>>,
}

impl<S: Into<Source>> From<S> for Catalog {
    fn from(source: S) -> Self {
        Self::default().source(source)
    }
}

impl Catalog {
    /// Adds a backend, a [`Relay`] or a [`Source`]. The first model of the first backend is the default.
    pub fn source(mut self, source: impl Into<Source>) -> Self {
        self.sources.push(source.into());
        self.balancer.add_replica();
        self
    }

    /// Sends requests for `name`, which may end in `*`, to the first of `models` that can answer.
    pub fn route(mut self, name: impl Into<String>, models: impl IntoIterator<Item: Into<String>>) -> Self {
        self.routes.push((name.into(), models.into_iter().map(Into::into).collect()));
        self
    }

    /// The models in routes that nothing serves at present.
    pub fn dead_ends(&self) -> impl Iterator<Item = &str> {
        let models = self.routes.iter().flat_map(|(_, models)| models).map(String::as_str);
        models.filter(|model| self.choice(model).targets.is_empty())
    }

    pub(crate) fn alias(&mut self, name: String) {
        self.aliases.push(name);
    }

    pub(crate) fn default_model(&self) -> Option<String> {
        self.sources.iter().find_map(|source| {
            source.stock()?.models.iter().find_map(|model| source.names.ours(model.id()).into_iter().next())
        })
    }

    /// The model that `name` asks for and then its fallbacks, of which at least one has a target.
    pub(crate) fn find(&self, name: &str) -> Result<Vec<Choice<'_>>, ApiError> {
        let mut choices = match closest(&self.routes, name) {
            Some(((route, models), _)) => {
                let mut choices: Vec<_> = models.iter().map(|model| self.choice(model)).collect();
                // A key for one model is no key for its fallbacks, even if the route has its name.
                if !is_pattern(route) && !models.contains(route) {
                    choices.iter_mut().for_each(|choice| choice.aliases.push(route.clone()));
                }
                choices
            }
            None if self.aliases.iter().any(|alias| alias == name) => self.default_choices(),
            None => match self.choice(name) {
                // So that examples run as written.
                unclaimed if unclaimed.targets.is_empty() && is_claude(name) => self.default_choices(),
                choice => vec![choice],
            },
        };
        if choices.iter().all(|choice| choice.targets.is_empty()) {
            return Err(self.unserved(name));
        }
        if !self.aliases.is_empty() {
            let default = self.default_model();
            let defaults = choices.iter_mut().filter(|choice| Some(&choice.id) == default.as_ref());
            defaults.for_each(|choice| choice.aliases.extend_from_slice(&self.aliases));
        }
        Ok(choices)
    }

    /// The default model, with the fallbacks that a route of its name gives it.
    fn default_choices(&self) -> Vec<Choice<'_>> {
        let Some(default) = self.default_model() else { return Vec::new() };
        let route = self.routes.iter().find(|(route, _)| *route == default);
        let models = route.map_or(std::slice::from_ref(&default), |(_, models)| models);
        models.iter().map(|model| self.choice(model)).collect()
    }

    fn choice(&self, name: &str) -> Choice<'_> {
        let target = |(index, source)| Some(Target { index, source, via: Source::way_to(source, name)? });
        let mut targets: Vec<_> = self.sources.iter().enumerate().filter_map(target).collect();
        let model = targets.iter().find_map(|target| match &target.via {
            Via::Backend(_, model) => Some(Arc::clone(model)),
            Via::Relay(..) => None,
        });
        // A relay that takes any name must not be sent the prompts that are meant for a model of our own.
        let spells_out = |source: &Source| source.names.exact().any(|exact| exact == name);
        let may_turn_up = |source: &Source| {
            source.is_awaited()
                && (spells_out(source) || !is_claude(name) && source.names.theirs(name).is_some())
        };
        if model.is_some() || self.sources.iter().any(may_turn_up) {
            targets.retain(|target| target.source.relay().is_none() || spells_out(target.source));
        }
        match model.filter(|model| model.aliases.iter().any(|alias| alias == name) || model.id() == name) {
            Some(model) => Choice { id: model.id().to_owned(), aliases: model.aliases.clone(), targets },
            None => Choice { id: name.to_owned(), aliases: Vec::new(), targets },
        }
    }

    fn unserved(&self, name: &str) -> ApiError {
        let name = clip(name);
        if self.sources.iter().any(Source::is_awaited) {
            return ApiError::overloaded(format!(
                "No upstream that is up serves {name}, and one has yet to come up"
            ));
        }
        ApiError::not_found(format!("model: {name}"))
    }

    /// Whether the settings or a backend have named this model, rather than a caller alone.
    pub(crate) fn knows(&self, name: &str) -> bool {
        let has = |source: &Source| {
            source.names.exact().any(|exact| exact == name)
                || matches!(source.way_to(name), Some(Via::Backend(_, model)) if model.id() == name)
        };
        self.sources.iter().any(has)
            || self.routes.iter().any(|(_, models)| models.iter().any(|it| it == name))
    }

    /// The relay that is all there is, if it takes every name as it comes.
    pub(crate) fn sole_relay(&self) -> Option<&Relay> {
        match &self.sources[..] {
            [only] if only.names.is_everything() && self.routes.is_empty() => {
                only.relay().filter(|relay| relay.has_models_api())
            }
            _ => None,
        }
    }

    pub(crate) fn relays(&self) -> impl Iterator<Item = (&Source, &Relay)> {
        self.sources.iter().filter_map(|source| Some((source, source.relay()?)))
    }

    /// The backends' models, then those that the relays were found to have, and then the routes.
    pub(crate) fn list(&self, relayed: Vec<ModelInfo>) -> Vec<ModelInfo> {
        let mut all = Vec::<ModelInfo>::new();
        for (source, stock) in self.sources.iter().filter_map(|source| Some((source, source.stock()?))) {
            for model in &stock.models {
                all.extend(source.names.ours(model.id()).iter().map(|name| renamed(&model.info, name)));
            }
        }
        all.extend(relayed);
        for (route, models) in self.routes.iter().filter(|(route, _)| !is_pattern(route)) {
            let first = models.iter().find_map(|model| all.iter().find(|listed| listed.id == *model));
            all.extend(first.map(|info| renamed(info, route)));
        }
        let mut seen = HashSet::new();
        all.retain(|info| seen.insert(info.id.clone()));
        all
    }

    /// A backend that is alone may add routes. Beside others, its layers would see their traffic.
    pub(crate) fn extend(&self, api: Router) -> Router {
        match &self.sources[..] {
            [only] if let Some(stock) = only.stock() => stock.backend.extend(api),
            _ => api,
        }
    }

    pub(crate) fn has_crashed(&self) -> bool {
        self.sources.iter().filter_map(Source::stock).any(|stock| stock.backend.has_crashed())
    }

    /// Blocks while each backend saves what should outlive the process.
    pub(crate) fn shutdown(&self) {
        self.sources.iter().filter_map(Source::stock).for_each(|stock| stock.backend.shutdown());
    }
}

fn is_claude(name: &str) -> bool {
    name.starts_with("claude-")
}

/// A model's description under the name that callers use.
pub(crate) fn renamed(info: &ModelInfo, name: &str) -> ModelInfo {
    if info.id == name {
        return info.clone();
    }
    ModelInfo { id: name.to_owned(), display_name: name.to_owned(), ..info.clone() }
}
