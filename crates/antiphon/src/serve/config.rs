//! The settings of `serve`. One struct is both the flags and the file's `[serve]` table, and every field
//! is optional, so that a default never hides a value from the file.

pub mod backends;

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::{Path, PathBuf};

use antiphon_protocol::Prices;
use antiphon_server::Inspection;
use anyhow::ensure;
use clap::builder::BoolishValueParser;
use serde::Deserialize;
use serde::de::value::{self, StrDeserializer};

use self::backends::{Anthropic, Bedrock, List, Local, OpenAi, Script, Secret, Vertex, entries, is_pattern};
use crate::config::{File, one_or_many};

const BACKENDS: &str = "Backends (each may be repeated)";
const LOCAL: &str = "Local model";

#[derive(clap::Args, Default, Deserialize)]
#[cfg_attr(test, derive(Debug, PartialEq))]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    /// A GGUF file, a folder of safetensors, or a Hugging Face repository with an optional :QUANT
    /// [default, with no other backend: HuggingFaceTB/SmolLM2-1.7B-Instruct]
    #[arg(long, env = "ANTIPHON_MODEL", value_name = "SPEC", help_heading = BACKENDS)]
    #[serde(deserialize_with = "entries")]
    pub model: Vec<Local>,
    /// A JSON file of replies to play
    #[arg(long, env = "ANTIPHON_SCRIPT", value_name = "FILE", help_heading = BACKENDS)]
    #[serde(deserialize_with = "entries")]
    pub script: Vec<Script>,
    /// An OpenAI-compatible engine, ending in /v1; those with the same model are its replicas
    #[arg(long, env = "ANTIPHON_OPENAI", value_name = "URL", value_delimiter = ',', help_heading = BACKENDS)]
    #[arg(hide_env_values = true)]
    #[serde(deserialize_with = "entries")]
    pub openai: Vec<OpenAi>,
    /// A server of this API, such as `https://api.anthropic.com`, to relay every other model to
    #[arg(long, env = "ANTIPHON_ANTHROPIC", value_name = "URL", value_delimiter = ',', help_heading = BACKENDS)]
    #[arg(hide_env_values = true)]
    #[serde(deserialize_with = "entries")]
    pub anthropic: Vec<Anthropic>,
    #[arg(skip)]
    #[serde(deserialize_with = "entries")]
    pub bedrock: Vec<Bedrock>,
    #[arg(skip)]
    #[serde(deserialize_with = "entries")]
    pub vertex: Vec<Vertex>,
    /// For each name, the model that answers and then its fallbacks.
    #[arg(skip)]
    pub routes: BTreeMap<String, List>,
    /// Where the paths of keys start.
    #[arg(skip)]
    #[serde(skip)]
    pub folder: PathBuf,

    /// The key to each --openai upstream
    #[arg(long, env = "ANTIPHON_OPENAI_KEY", value_name = "KEY", hide_env_values = true)]
    pub openai_key: Option<Secret>,
    /// The key to each --anthropic upstream [default: the caller's own, if this server has no keys]
    #[arg(long, env = "ANTIPHON_ANTHROPIC_KEY", value_name = "KEY", hide_env_values = true)]
    pub anthropic_key: Option<Secret>,
    /// Another name for the default model; may be repeated
    #[arg(long, env = "ANTIPHON_ALIAS", value_name = "NAME", value_delimiter = ',')]
    #[serde(deserialize_with = "one_or_many")]
    pub alias: Option<Vec<String>>,
    /// The address to listen on; any but loopback needs a key [default: 127.0.0.1]
    #[arg(long, env = "ANTIPHON_HOST")]
    pub host: Option<String>,
    /// The port to listen on; 0 picks a free one [default: 8787]
    #[arg(long, env = "ANTIPHON_PORT", value_name = "N")]
    pub port: Option<u16>,
    /// An admin key without limits; may be repeated. `antiphon keys` makes others
    #[arg(long, env = "ANTIPHON_API_KEY", value_name = "KEY", value_delimiter = ',', hide_env_values = true)]
    #[serde(deserialize_with = "one_or_many")]
    pub api_key: Option<Vec<String>>,
    /// A Redis or Valkey through which several servers share keys and rate limits
    #[arg(long, env = "ANTIPHON_REDIS", value_name = "URL", hide_env_values = true)]
    pub redis: Option<String>,
    /// How many connections may be open before the answer is 529 [default: 10000]
    #[arg(long, env = "ANTIPHON_MAX_CONNECTIONS", value_name = "N")]
    pub max_connections: Option<NonZeroUsize>,
    /// How many items of batches are answered at once [default: 16]
    #[arg(long, env = "ANTIPHON_BATCH_CONCURRENCY", value_name = "N")]
    pub batch_concurrency: Option<NonZeroU16>,
    /// The most that the files and unfinished batches of one workspace may take [default: 10240]
    #[arg(long, env = "ANTIPHON_STORAGE_QUOTA_MIB", value_name = "N")]
    pub storage_quota_mib: Option<u64>,
    /// What the page at /inspector keeps of prompts; with `text` it quotes what changed [default: hashes]
    #[arg(long, env = "ANTIPHON_INSPECTOR", value_name = "hashes|text|off")]
    #[arg(value_parser = |word: &str| Inspection::deserialize(StrDeserializer::<value::Error>::new(word)))]
    pub inspector: Option<Inspection>,
    /// By the id of a model.
    #[arg(skip)]
    pub prices: BTreeMap<String, Prices>,
    /// Where the database, uploads and the disk cache are kept [default: antiphon in the user's data folder]
    #[arg(long, env = "ANTIPHON_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// A TOML file that extends the table of Claude models, for prices and for the rules that a script applies
    #[arg(long, env = "ANTIPHON_MODEL_TABLE", value_name = "FILE")]
    pub model_table: Option<PathBuf>,

    /// The window in tokens [default: what fits the model and this machine]
    #[arg(long, env = "ANTIPHON_CONTEXT", value_name = "N", help_heading = LOCAL)]
    pub context: Option<NonZeroUsize>,
    /// Threads for tensor work [default: one for each physical core]
    #[arg(long, env = "ANTIPHON_THREADS", value_name = "N", help_heading = LOCAL)]
    pub threads: Option<NonZeroUsize>,
    /// A Jinja file to use instead of the model's own chat template
    #[arg(long, env = "ANTIPHON_CHAT_TEMPLATE", value_name = "FILE", help_heading = LOCAL)]
    pub chat_template: Option<PathBuf>,
    /// The temperature of a request that gives none
    #[arg(long, env = "ANTIPHON_TEMPERATURE", value_name = "X", help_heading = LOCAL)]
    pub temperature: Option<f32>,
    /// The top_p of a request that gives none
    #[arg(long, env = "ANTIPHON_TOP_P", value_name = "X", help_heading = LOCAL)]
    pub top_p: Option<f32>,
    /// The top_k of a request that gives none; 0 keeps every token
    #[arg(long, env = "ANTIPHON_TOP_K", value_name = "N", help_heading = LOCAL)]
    pub top_k: Option<usize>,
    /// How many requests run at once [default: 8]
    #[arg(long, env = "ANTIPHON_PARALLEL", value_name = "N", help_heading = LOCAL)]
    pub parallel: Option<NonZeroUsize>,
    /// How many more may wait before the answer is 529 [default: 256]
    #[arg(long, env = "ANTIPHON_QUEUE", value_name = "N", help_heading = LOCAL)]
    pub queue: Option<usize>,
    /// Memory for prefixes that no longer fit the context [default: an eighth of it, at most 8192]
    #[arg(long, env = "ANTIPHON_RAM_CACHE_MIB", value_name = "N", help_heading = LOCAL)]
    pub ram_cache_mib: Option<u64>,
    /// Whether marked prefixes are kept on disk [default: on]
    #[arg(long, env = "ANTIPHON_DISK_CACHE", value_name = "on|off", help_heading = LOCAL)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub disk_cache: Option<bool>,
    /// The most that the disk cache may take [default: 4096]
    #[arg(long, env = "ANTIPHON_DISK_CACHE_MIB", value_name = "N", help_heading = LOCAL)]
    pub disk_cache_mib: Option<u64>,
    /// Whether tokens are guessed from the prompt and verified several at a time [default: on]
    #[arg(long, env = "ANTIPHON_DRAFTS", value_name = "on|off", help_heading = LOCAL)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub drafts: Option<bool>,
    /// Whether antiphon's CPU kernels run in place of llama.cpp's [default: on]
    #[arg(long, env = "ANTIPHON_KERNELS", value_name = "on|off", help_heading = LOCAL)]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub kernels: Option<bool>,
}

impl Config {
    /// Fills the gaps from the file.
    pub fn with_file(self, file: File) -> anyhow::Result<Self> {
        let config = self.over(file.serve.relative_to(&file.folder));
        let config = Self { folder: file.folder, ..config };
        config.check()?;
        Ok(config)
    }

    /// How many backends the settings name.
    pub fn backends(&self) -> usize {
        self.model.len() + self.script.len() + self.openai.len() + self.relays()
    }

    fn relays(&self) -> usize {
        self.anthropic.len() + self.bedrock.len() + self.vertex.len()
    }

    /// A path in a file means the same wherever the server is started.
    fn relative_to(mut self, folder: &Path) -> Self {
        let own = [&mut self.data_dir, &mut self.model_table, &mut self.chat_template];
        let templates = self.model.iter_mut().map(|model| &mut model.chat_template);
        let scripts = self.script.iter_mut().map(|script| &mut script.file);
        for path in own.into_iter().chain(templates).flatten().chain(scripts) {
            *path = folder.join(&path);
        }
        for Local { spec, .. } in &mut self.model {
            // Anything else is the name of a repository.
            let without_quant = spec.rsplit_once(':').map_or(spec.as_str(), |(name, _)| name);
            if folder.join(without_quant).exists() {
                *spec = folder.join(&spec).to_string_lossy().into_owned();
            }
        }
        self
    }

    fn over(self, file: Self) -> Self {
        // What is served is one choice, so any backend on the command line displaces all of the file's.
        let is_chosen = self.backends() > 0;
        let drops_openai = is_chosen && !file.openai.is_empty();
        let drops_anthropic = is_chosen && !file.anthropic.is_empty();
        let (model, script, openai, anthropic, bedrock, vertex, routes) = match is_chosen {
            false => {
                (file.model, file.script, file.openai, file.anthropic, file.bedrock, file.vertex, file.routes)
            }
            true => {
                (self.model, self.script, self.openai, self.anthropic, self.bedrock, self.vertex, self.routes)
            }
        };
        Self {
            model,
            script,
            openai,
            anthropic,
            bedrock,
            vertex,
            routes,
            folder: self.folder,
            // The file's keys are for the file's upstreams, if it has any of that kind.
            openai_key: self.openai_key.or(file.openai_key.filter(|_| !drops_openai)),
            anthropic_key: self.anthropic_key.or(file.anthropic_key.filter(|_| !drops_anthropic)),
            alias: self.alias.or(file.alias),
            host: self.host.or(file.host),
            port: self.port.or(file.port),
            api_key: self.api_key.or(file.api_key),
            redis: self.redis.or(file.redis),
            batch_concurrency: self.batch_concurrency.or(file.batch_concurrency),
            storage_quota_mib: self.storage_quota_mib.or(file.storage_quota_mib),
            max_connections: self.max_connections.or(file.max_connections),
            inspector: self.inspector.or(file.inspector),
            prices: file.prices,
            data_dir: self.data_dir.or(file.data_dir),
            model_table: self.model_table.or(file.model_table),
            context: self.context.or(file.context),
            threads: self.threads.or(file.threads),
            chat_template: self.chat_template.or(file.chat_template),
            temperature: self.temperature.or(file.temperature),
            top_p: self.top_p.or(file.top_p),
            top_k: self.top_k.or(file.top_k),
            parallel: self.parallel.or(file.parallel),
            queue: self.queue.or(file.queue),
            ram_cache_mib: self.ram_cache_mib.or(file.ram_cache_mib),
            disk_cache: self.disk_cache.or(file.disk_cache),
            disk_cache_mib: self.disk_cache_mib.or(file.disk_cache_mib),
            drafts: self.drafts.or(file.drafts),
            kernels: self.kernels.or(file.kernels),
        }
    }

    fn check(&self) -> anyhow::Result<()> {
        ensure!(
            self.alias.is_none() || self.relays() == 0 || self.relays() < self.backends(),
            "alias: a relay has no default model. Name one under [serve.routes] in the config file"
        );
        for (name, List(models)) in &self.routes {
            is_pattern(name)?;
            ensure!(!models.concat().contains('*'), "routes: {name:?} must lead to whole ids, without `*`");
        }
        for (model, Prices { input, output, cache_read, .. }) in &self.prices {
            let is_price = |price: &&f64| price.is_finite() && **price >= 0.0;
            ensure!(
                [input, output, cache_read].iter().all(is_price),
                "prices: {model:?} needs numbers from 0 up"
            );
        }
        let fits_a_header = |key: &String| !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            self.api_key.iter().flatten().all(fits_a_header),
            "api-key: a key is one or more ASCII characters, without spaces or line breaks"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests;
