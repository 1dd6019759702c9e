//! Opens every backend that the settings name, and puts them in one catalog.

use std::num::NonZeroU64;

use antiphon_client::AwsCredentials;
use antiphon_engine::source::DEFAULT_MODEL;
use antiphon_server::{Catalog, OpenAiSettings, Relay, Script, Source};
use anyhow::{Context, bail};
use futures_util::future::try_join_all;

use super::config::backends::{self, Models, Secret};
use super::{Config, local};
use crate::input;

/// What a script is called when it has no other name.
const SCRIPT_MODEL: &str = "script";

pub async fn open(config: &Config) -> anyhow::Result<Catalog> {
    // Models come last, since a download can take an hour and should not end in a complaint about a URL.
    let scripts =
        config.script.iter().map(|entry| script(config, entry)).collect::<anyhow::Result<Vec<_>>>()?;
    let relays = relays(config)?;
    let urls = config.openai.iter().flat_map(|entry| entry.url.0.iter().map(move |url| (entry, url)));
    let engines = try_join_all(urls.map(|(entry, url)| openai(config, entry, url))).await?;
    let default = [backends::Local::from(DEFAULT_MODEL.to_owned())];
    let models = local::load(config, if config.backends() == 0 { &default } else { &config.model }).await?;

    let sources = [models, engines, scripts, relays].into_iter().flatten();
    let catalog = sources.fold(Catalog::default(), Catalog::source);
    let catalog =
        config.routes.iter().fold(catalog, |catalog, (name, models)| catalog.route(name, &models.0));
    for model in catalog.dead_ends() {
        tracing::warn!("A route leads to {model:?}, which no backend serves at present");
    }
    Ok(catalog)
}

fn script(config: &Config, entry: &backends::Script) -> anyhow::Result<Source> {
    let script =
        Script::from_json(input::text(&entry.file)?).with_context(|| entry.file.display().to_string())?;
    let source = Source::from(script.models(input::model_table(config.model_table.as_deref())?));
    Ok(match &entry.models {
        // It has a stand-in for every Claude model, which would take their names from the other backends.
        None if config.backends() > 1 => source.model(SCRIPT_MODEL, SCRIPT_MODEL),
        models => member(source, models, false),
    })
}

async fn openai(config: &Config, entry: &backends::OpenAi, url: &str) -> anyhow::Result<Source> {
    let open = async {
        let key = reveal(config, entry.key.as_ref().or(config.openai_key.as_ref()))?;
        let settings =
            OpenAiSettings { key, engine: entry.engine, context: entry.context.map(NonZeroU64::get) };
        anyhow::Ok(member(Source::openai(url, settings).await?, &entry.models, entry.standby))
    };
    open.await.context("openai")
}

fn relays(config: &Config) -> anyhow::Result<Vec<Source>> {
    let mut sources = Vec::new();
    for entry in &config.anthropic {
        sources.push(member(anthropic(config, entry).context("anthropic")?, &entry.models, entry.standby));
    }
    for entry in &config.bedrock {
        sources.push(member(bedrock(config, entry).context("bedrock")?, &entry.models, entry.standby));
    }
    for entry in &config.vertex {
        sources.push(member(vertex(config, entry).context("vertex")?, &entry.models, entry.standby));
    }
    Ok(sources)
}

fn anthropic(config: &Config, entry: &backends::Anthropic) -> anyhow::Result<Relay> {
    let key = reveal(config, entry.key.as_ref().or(config.anthropic_key.as_ref()))?;
    let relay = Relay::anthropic(&entry.url, key.as_deref())?;
    entry
        .headers
        .iter()
        .try_fold(relay, |relay, (name, value)| Ok(relay.header(name, &value.reveal(&config.folder)?)?))
}

fn bedrock(config: &Config, entry: &backends::Bedrock) -> anyhow::Result<Relay> {
    let [key, id, secret, session_token] =
        [&entry.key, &entry.access_key_id, &entry.secret_access_key, &entry.session_token]
            .map(|it| reveal(config, it.as_ref()));
    let credentials = match (key?, id?, secret?, session_token?) {
        (None, None, None, None) => None,
        (Some(key), None, None, None) => Some(AwsCredentials::Token(key)),
        (None, Some(id), Some(secret), session_token) => {
            Some(AwsCredentials::Keys { id, secret, session_token })
        }
        _ => bail!("give either `key`, or `access-key-id` and `secret-access-key`"),
    };
    Ok(Relay::bedrock(antiphon_client::Bedrock {
        region: Some(entry.region.clone()),
        base_url: entry.url.clone(),
        credentials,
        geography: entry.geography.clone(),
        mantle: entry.mantle,
    })?)
}

fn vertex(config: &Config, entry: &backends::Vertex) -> anyhow::Result<Relay> {
    Ok(Relay::vertex(antiphon_client::Vertex {
        region: Some(entry.region.clone()),
        project: Some(entry.project.clone()),
        base_url: entry.url.clone(),
        token: reveal(config, entry.key.as_ref())?,
    })?)
}

fn reveal(config: &Config, secret: Option<&Secret>) -> anyhow::Result<Option<String>> {
    secret.map(|secret| secret.reveal(&config.folder)).transpose()
}

fn member(source: impl Into<Source>, models: &Option<Models>, standby: bool) -> Source {
    let pairs = models.iter().flat_map(|models| &models.0);
    let source = pairs.fold(source.into(), |source, (name, id)| source.model(name, id));
    if standby { source.standby() } else { source }
}
