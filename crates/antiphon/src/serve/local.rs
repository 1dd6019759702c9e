//! Loads the open-weight model that the settings name.

use antiphon_server::Server;

use super::config::Config;

/// Blocks while the model is fetched and loaded.
pub fn load(_: &Config) -> anyhow::Result<Server> {
    anyhow::bail!("this build cannot run a local model")
}
