//! What each Claude model accepts and costs. Models change monthly, so this is data that users extend.

use std::sync::LazyLock;

use serde::Deserialize;
use toml::{Table, Value};

use crate::{Effort, Usage};

/// The Claude models, by id and alias.
///
/// ```
/// use antiphon_protocol::{ModelTable, Usage};
///
/// let table = ModelTable::builtin().extended(
///     r#"
///     [[model]]
///     id = "claude-sonnet-6"
///     like = "claude-sonnet-5-6"
///     prices = { output = 8 }
///     "#,
/// )?;
/// let usage = Usage::new(1_000_000, 500_000);
/// assert_eq!(table.get("claude-sonnet-6").map(|model| model.prices.cost(&usage)), Some(6.0));
/// # Ok::<(), antiphon_protocol::ModelTableError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ModelTable {
    /// Each model beside its fields as written, which later entries inherit.
    models: Vec<(ClaudeModel, Table)>,
    retired: Vec<String>,
}

/// Why a model table could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ModelTableError(String);

/// One model's limits, prices and rules.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct ClaudeModel {
    /// The id that replies name.
    pub id: String,
    /// Other ids that it answers to.
    #[serde(default)]
    pub aliases: Vec<String>,
    /// The most tokens in a prompt.
    pub context_window: u64,
    /// The largest `max_tokens`.
    pub max_output_tokens: u64,
    /// The shortest prefix that is cached, in tokens.
    pub cache_minimum: u64,
    /// Bytes of English text in a token, for estimates.
    pub bytes_per_token: Option<f64>,
    /// What its tokens cost.
    pub prices: Prices,
    /// The values of `thinking.type` that it takes.
    pub thinking: Vec<String>,
    /// Whether it thinks when `thinking` is left out.
    #[serde(default)]
    pub thinks_by_default: bool,
    /// Whether a new user turn takes earlier thinking out of the prompt.
    #[serde(default)]
    pub strips_old_thinking: bool,
    /// The efforts that it takes; none if it has no such parameter.
    #[serde(default)]
    pub efforts: Vec<Effort>,
    /// The effort when none is given.
    pub default_effort: Option<Effort>,
    /// What it refuses that other models take.
    #[serde(default)]
    pub removed: Vec<Feature>,
}

/// Something that only some models take.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Feature {
    /// `temperature`, `top_p` and `top_k`.
    Sampling,
    /// A final assistant message for the model to continue.
    Prefill,
    /// A `tool_choice` of `any` or `tool`.
    ForcedTool,
    /// Messages with the role `system`.
    SystemRole,
    /// Effort `xhigh` or `max` with thinking off.
    TopEffortWithoutThinking,
    /// Keywords that JSON Schema does not define, in a strict schema.
    NonstandardSchemaKeywords,
}

/// US dollars for a million tokens.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prices {
    /// Uncached input. Cache writes are a multiple of this.
    pub input: f64,
    /// Output, thinking included.
    pub output: f64,
    /// Input read from the cache.
    pub cache_read: f64,
    long_prompt: Option<LongPrompt>,
}

/// Every price is multiplied by `factor` for a prompt of more than `above` tokens.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct LongPrompt {
    above: u64,
    factor: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TableFile {
    #[serde(default)]
    retired: Vec<String>,
    #[serde(default)]
    model: Vec<Table>,
}

impl ModelTable {
    /// The table that ships with this crate.
    pub fn builtin() -> &'static Self {
        static BUILTIN: LazyLock<ModelTable> = LazyLock::new(|| {
            ModelTable::default().extended(include_str!("models.toml")).expect("the built-in table is tested")
        });
        &BUILTIN
    }

    /// This table with the entries of a TOML file. An entry for a known id changes only the fields it gives.
    pub fn extended(&self, toml: &str) -> Result<Self, ModelTableError> {
        let file: TableFile = toml::from_str(toml).map_err(|error| ModelTableError(error.to_string()))?;
        let mut table = self.clone();
        table.models.retain(|(model, _)| !file.retired.iter().any(|prefix| model.id.starts_with(prefix)));
        table.retired.extend(file.retired);
        for entry in file.model {
            let id = entry.get("id").and_then(Value::as_str).map(str::to_owned);
            let id = id.ok_or_else(|| ModelTableError("every [[model]] needs an `id`".into()))?;
            table.add(&id, entry).map_err(|cause| ModelTableError(format!("model {id:?}: {cause}")))?;
        }
        Ok(table)
    }

    /// The model with this id or alias.
    pub fn get(&self, id: &str) -> Option<&ClaudeModel> {
        self.index_of(id).map(|index| &self.models[index].0)
    }

    /// Every model, newest first.
    pub fn iter(&self) -> impl Iterator<Item = &ClaudeModel> {
        self.models.iter().rev().map(|(model, _)| model)
    }

    /// Whether the API once had this model and no longer does.
    pub fn is_retired(&self, id: &str) -> bool {
        self.get(id).is_none() && self.retired.iter().any(|prefix| id.starts_with(prefix))
    }

    fn index_of(&self, id: &str) -> Option<usize> {
        self.models
            .iter()
            .rposition(|(model, _)| model.id == id || model.aliases.iter().any(|alias| alias == id))
    }

    fn add(&mut self, id: &str, mut entry: Table) -> Result<(), String> {
        let known = self.index_of(id);
        let mut fields = match (entry.remove("like"), known) {
            (Some(like), _) => {
                let index = like.as_str().and_then(|like| self.index_of(like));
                let mut fields =
                    self.models[index.ok_or(format!("`like` names no earlier model: {like}"))?].1.clone();
                fields.remove("aliases");
                fields
            }
            (None, Some(index)) => {
                // The entry may have named the model by an alias.
                entry.remove("id");
                self.models[index].1.clone()
            }
            (None, None) => Table::new(),
        };
        merge(&mut fields, entry);
        let model =
            fields.clone().try_into().map_err(|error| error.to_string().trim_end().replace('\n', " "))?;
        match known {
            Some(index) => self.models[index] = (model, fields),
            None => self.models.push((model, fields)),
        }
        Ok(())
    }
}

fn merge(base: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (base.get_mut(&key), change) {
            (Some(Value::Table(base)), Value::Table(changes)) => merge(base, changes),
            (_, change) => drop(base.insert(key, change)),
        }
    }
}

impl ClaudeModel {
    /// Whether the model takes `feature`.
    pub fn has(&self, feature: Feature) -> bool {
        !self.removed.contains(&feature)
    }
}

impl Prices {
    /// What the tokens of a reply cost, in US dollars. Fast mode and server-run tools cost more.
    pub fn cost(&self, usage: &Usage) -> f64 {
        const WRITE_5M: f64 = 1.25;
        const WRITE_1H: f64 = 2.0;
        const BATCH: f64 = 0.5;
        const US_ONLY: f64 = 1.1;

        let for_an_hour = usage.cache_creation.as_ref().map_or(0, |split| split.ephemeral_1h_input_tokens);
        let charges = [
            (usage.input_tokens, self.input),
            (usage.cache_written().saturating_sub(for_an_hour), self.input * WRITE_5M),
            (for_an_hour, self.input * WRITE_1H),
            (usage.cache_read(), self.cache_read),
            (usage.output_tokens, self.output),
        ];
        let factors = [
            self.long_prompt
                .as_ref()
                .filter(|long| usage.prompt_tokens() > long.above)
                .map(|long| long.factor),
            (usage.service_tier.as_deref() == Some("batch")).then_some(BATCH),
            usage.extra.get("inference_geo").is_some_and(|geo| geo == "us").then_some(US_ONLY),
        ];
        let dollars = charges.iter().map(|(tokens, price)| *tokens as f64 * price).sum::<f64>() / 1e6;
        dollars * factors.iter().flatten().product::<f64>()
    }
}
