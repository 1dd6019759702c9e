//! `antiphon keys`: creates, lists and revokes keys. Running servers notice by themselves.

use std::io::{self, Write};
use std::num::NonZeroU64;

use antiphon_server::{Grant, Key, Keys, Limits, StoreError};
use anyhow::{Context, bail};
use serde_json::json;

use super::{Store, table};
use crate::terminal;

const EXAMPLES: &str = "\
Examples:
  antiphon keys create ops --admin
  antiphon keys create ci --model 'claude-haiku-*' --rpm 60 --itpm 200000 --otpm 20000
  antiphon keys list
  antiphon keys revoke ci";

/// Create, list and revoke a server's API keys, without a restart
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Create(Create),
    List(List),
    Revoke(Revoke),
}

/// Make a key, and print it alone on stdout. It cannot be shown again
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
struct Create {
    /// Who or what the key is for
    #[arg(value_parser = name)]
    name: String,
    /// Keys in one workspace share cached prompts, batches and files [default: one of its own]
    #[arg(long, value_name = "NAME", value_parser = name)]
    workspace: Option<String>,
    /// A model that the key may use, where a final * stands for any ending; may be repeated [default: all]
    #[arg(long = "model", value_name = "ID", value_delimiter = ',', value_parser = pattern)]
    models: Vec<String>,
    /// Requests per minute [default: no limit]
    #[arg(long, value_name = "N")]
    rpm: Option<NonZeroU64>,
    /// Input tokens per minute, not counting cache reads [default: no limit]
    #[arg(long, value_name = "N")]
    itpm: Option<NonZeroU64>,
    /// Output tokens per minute [default: no limit]
    #[arg(long, value_name = "N")]
    otpm: Option<NonZeroU64>,
    /// Let the key see the metrics and the inspector, which cover every workspace
    #[arg(long)]
    admin: bool,
    #[command(flatten)]
    store: Store,
}

/// Show every key, oldest first
#[derive(clap::Args)]
struct List {
    /// Print one JSON object for each key
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: Store,
}

/// Revoke a key for good. Running servers refuse it once this returns
#[derive(clap::Args)]
struct Revoke {
    /// Its id, its name, or the key itself
    key: String,
    #[command(flatten)]
    store: Store,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    match args.action {
        Action::Create(create) => create.run().await,
        Action::List(list) => list.run().await,
        Action::Revoke(revoke) => revoke.run().await,
    }
}

impl Create {
    async fn run(self) -> anyhow::Result<()> {
        let Self { name, workspace, models, rpm, itpm, otpm, admin, store } = self;
        let limits = Limits { requests: rpm, input_tokens: itpm, output_tokens: otpm };
        let accounts = store.open().await?;
        let was_open = !accounts.keys.are_required();
        let (key, secret) = accounts.keys.create(Grant { name, workspace, models, limits, admin }).await?;
        // Only the error's text is passed on, since a closed pipe would be forgiven.
        if let Err(error) = writeln!(io::stdout(), "{secret}") {
            bail!("{} was made, but its secret is lost: {error}. Revoke it, and make another", key.id);
        }
        let place = if key.shared { "Redis".into() } else { accounts.folder.display().to_string() };
        terminal::note(&format!("Created {} in {place}. Only its hash is kept, so copy it now.", key.id));
        if was_open {
            terminal::note("From now on, a server on this folder requires a key.");
            tokio::time::sleep(Keys::DELAY).await;
        }
        Ok(())
    }
}

impl List {
    async fn run(self) -> anyhow::Result<()> {
        let accounts = self.store.open().await?;
        if let Err(error) = accounts.keys.refresh().await {
            terminal::note(&format!("warning: this list may be out of date. {error}"));
        }
        let keys = accounts.keys.list();
        if self.json {
            return Ok(keys.iter().try_for_each(|key| terminal::print_json_line(&describe(key)))?);
        }
        if keys.is_empty() {
            terminal::note(&format!("There are no keys in {}.", accounts.folder.display()));
            return Ok(());
        }
        let head = ["ID", "NAME", "STATUS", "CREATED", "WORKSPACE", "MODELS", "RPM", "ITPM", "OTPM"];
        let rows = [head.map(String::from).to_vec()].into_iter().chain(keys.into_iter().map(row));
        Ok(table::print(&rows.collect::<Vec<_>>(), 6)?)
    }
}

impl Revoke {
    async fn run(self) -> anyhow::Result<()> {
        let accounts = self.store.open().await?;
        let keys = accounts.keys.list();
        let is_meant = |key: &&Key| {
            let by_name = key.revoked.is_none() && key.grant.name == self.key;
            by_name || key.id == self.key || key.has_secret(&self.key)
        };
        let key = match keys.iter().filter(is_meant).collect::<Vec<_>>()[..] {
            [key] => key,
            [] => {
                accounts.keys.refresh().await.context("cannot look for the key")?;
                // What was given may be a secret, so it is not repeated.
                bail!("no key in {} has this id, name or secret", accounts.folder.display());
            }
            ref several => {
                let ids: Vec<_> = several.iter().map(|key| key.id.as_str()).collect();
                bail!("several keys have this name; give one of their ids: {}", ids.join(", "));
            }
        };
        match accounts.keys.revoke(key).await {
            Err(error @ StoreError::Redis(_)) if key.shared => {
                bail!("{} is revoked in this data folder, but other servers do not know yet. {error}", key.id)
            }
            Ok(()) | Err(StoreError::Redis(_)) => {
                tokio::time::sleep(Keys::DELAY).await;
                terminal::note(&format!("Revoked {} ({}).", key.id, key.grant.name));
                Ok(())
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn describe(key: &Key) -> serde_json::Value {
    let Key { id, grant: Grant { name, workspace, models, limits, admin }, created, revoked, shared, .. } =
        key;
    json!({
        "id": id, "name": name, "workspace": workspace, "models": models, "limits": limits,
        "admin": admin, "shared": shared, "created": created, "revoked": revoked,
    })
}

fn row(key: Key) -> Vec<String> {
    let Grant { name, workspace, models, limits, admin } = key.grant;
    let status = match (key.revoked, admin) {
        (Some(_), _) => "revoked",
        (None, true) => "admin",
        (None, false) => "active",
    };
    let models = if models.is_empty() { "*".into() } else { models.join(",") };
    let limits = [limits.requests, limits.input_tokens, limits.output_tokens];
    let mut row = vec![key.id, name, status.into(), key.created, workspace.unwrap_or("-".into()), models];
    row.extend(limits.map(|limit| limit.map_or("-".into(), |limit| limit.to_string())));
    row
}

fn name(text: &str) -> Result<String, &'static str> {
    let is_valid = (1..=100).contains(&text.trim().chars().count()) && !text.contains(char::is_control);
    is_valid.then(|| text.trim().into()).ok_or("it must be 1 to 100 characters, on one line")
}

fn pattern(text: &str) -> Result<String, &'static str> {
    let pattern = name(text)?;
    let start = pattern.trim_suffix('*');
    if start.contains('*') { Err("a * may only stand at the end") } else { Ok(pattern) }
}
