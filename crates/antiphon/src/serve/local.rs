//! Loads the open-weight models that the settings name.

use std::num::NonZeroUsize;

use antiphon_engine::{Engine, Settings};
use antiphon_server::{Local, Source};
use anyhow::Context;

use super::Config;
use super::config::backends;
use crate::{config, input};

pub async fn load(config: &Config, entries: &[backends::Local]) -> anyhow::Result<Vec<Source>> {
    // A download can take an hour, and should not end in a complaint about a flag.
    let checked = entries.iter().map(|entry| Ok((entry.clone(), settings(config, entry)?)));
    let checked: Vec<_> = checked.collect::<anyhow::Result<_>>()?;
    tokio::task::spawn_blocking(|| {
        checked.into_iter().map(|(entry, settings)| open(entry, &settings)).collect()
    })
    .await?
}

/// Blocks while the model is fetched and loaded.
fn open(entry: backends::Local, settings: &Settings) -> anyhow::Result<Source> {
    let model = crate::pull::fetch(&entry.spec)?;
    let (id, engine) = (entry.name.unwrap_or(model.id), Engine::load(&model.path, settings)?);
    tracing::info!("Loaded {}: {engine}", id.escape_debug());
    let source = Source::from(Local::new(id, engine));
    Ok(if entry.standby { source.standby() } else { source })
}

fn settings(config: &Config, entry: &backends::Local) -> anyhow::Result<Settings> {
    let defaults = Settings::default();
    let data_dir = || {
        let folder = config.data_dir.clone().or_else(config::data_dir);
        folder.context("this user has no data folder: give --data-dir, or --disk-cache off")
    };
    let disk_cache = config.disk_cache.unwrap_or(true).then(data_dir).transpose()?;
    let chat_template = entry.chat_template.as_deref().or(config.chat_template.as_deref());
    let settings = Settings {
        context: entry.context.or(config.context).map(NonZeroUsize::get),
        threads: entry.threads.or(config.threads).map(NonZeroUsize::get),
        chat_template: chat_template.map(input::text).transpose()?,
        temperature: entry.temperature.or(config.temperature),
        top_p: entry.top_p.or(config.top_p),
        top_k: entry.top_k.or(config.top_k),
        parallel: entry.parallel.or(config.parallel).map_or(defaults.parallel, NonZeroUsize::get),
        queue: config.queue.unwrap_or(defaults.queue),
        ram_cache_mib: config.ram_cache_mib,
        disk_cache: disk_cache.map(|folder| folder.join("kv")),
        disk_cache_mib: config.disk_cache_mib.unwrap_or(defaults.disk_cache_mib),
        drafts: config.drafts.unwrap_or(defaults.drafts),
        kernels: config.kernels.unwrap_or(defaults.kernels),
    };
    settings.check()?;
    Ok(settings)
}
