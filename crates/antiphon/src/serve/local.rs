//! Loads the open-weight model that the settings name.

use std::num::NonZeroUsize;

use antiphon_engine::source::DEFAULT_MODEL;
use antiphon_engine::{Engine, Settings};
use antiphon_server::{Local, Server};
use anyhow::Context;

use super::Config;
use crate::config;

/// Blocks while the model is fetched and loaded.
pub fn load(config: &Config) -> anyhow::Result<Server> {
    let settings = settings(config)?;
    // A download can take an hour, and should not end in a complaint about a flag.
    settings.check()?;
    let model = crate::pull::fetch(config.model.as_deref().unwrap_or(DEFAULT_MODEL))?;
    let engine = Engine::load(&model.path, &settings)?;
    tracing::info!("Loaded {}: {engine}", model.id.escape_debug());
    Ok(Server::new(Local::new(model.id, engine)))
}

fn settings(config: &Config) -> anyhow::Result<Settings> {
    let defaults = Settings::default();
    let data_dir = || {
        let folder = config.data_dir.clone().or_else(config::data_dir);
        folder.context("this user has no data folder: give --data-dir, or --disk-cache off")
    };
    let disk_cache = config.disk_cache.unwrap_or(true).then(data_dir).transpose()?;
    Ok(Settings {
        context: config.context.map(NonZeroUsize::get),
        threads: config.threads.map(NonZeroUsize::get),
        chat_template: config.chat_template.as_deref().map(config::read).transpose()?,
        temperature: config.temperature,
        top_p: config.top_p,
        top_k: config.top_k,
        parallel: config.parallel.map_or(defaults.parallel, NonZeroUsize::get),
        queue: config.queue.unwrap_or(defaults.queue),
        ram_cache_mib: config.ram_cache_mib,
        disk_cache: disk_cache.map(|folder| folder.join("kv")),
        disk_cache_mib: config.disk_cache_mib.unwrap_or(defaults.disk_cache_mib),
        drafts: config.drafts.unwrap_or(defaults.drafts),
        kernels: config.kernels.unwrap_or(defaults.kernels),
    })
}
