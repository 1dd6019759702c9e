//! `antiphon keys` and `antiphon usage`, which work on a server's data folder whether it runs or not.

pub mod keys;
mod table;
pub mod usage;

use std::path::{Path, PathBuf};

use antiphon_server::{Database, Keys};
use anyhow::Context;

use crate::config::{self, Location};

const STORE: &str = "Where keys and usage are kept (as for `antiphon serve`)";

/// The settings of `serve` that say where its accounts are.
#[derive(clap::Args)]
#[command(next_help_heading = STORE)]
struct Store {
    #[command(flatten)]
    file: Location,
    /// The server's data folder [default: antiphon in the user's data folder]
    #[arg(long, env = "ANTIPHON_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The Redis or Valkey through which servers share keys
    #[arg(long, env = "ANTIPHON_REDIS", value_name = "URL", hide_env_values = true)]
    redis: Option<String>,
}

/// The stores, opened.
pub struct Accounts {
    pub folder: PathBuf,
    pub database: Database,
    pub keys: Keys,
}

impl Store {
    async fn open(self) -> anyhow::Result<Accounts> {
        let file = self.file.load()?;
        let folder = self.data_dir.or_else(|| Some(file.folder.join(file.serve.data_dir?)));
        Accounts::open(folder.as_deref(), self.redis.or(file.serve.redis).as_deref()).await
    }
}

impl Accounts {
    pub async fn open(data_dir: Option<&Path>, redis: Option<&str>) -> anyhow::Result<Self> {
        let folder = data_dir.map(Path::to_owned).or_else(config::data_dir);
        let folder = folder.context("this user has no data folder; name one with --data-dir")?;
        let database = Database::open(&folder)
            .with_context(|| format!("cannot open the database in {}", folder.display()))?;
        let keys = Keys::open(database.clone(), redis).await?;
        Ok(Self { folder, database, keys })
    }
}
