//! Compiles the grammars that replies are held to, and keeps the latest ones.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use antiphon_protocol::{ApiError, CustomTool, Position};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{SimpleVob, TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::family::Family;
use super::lark::{self, Lark, Parameters};
use super::schema::Schema;
use super::tokenizer::Tokenizer;
use crate::Token;
use crate::error::{Doing, Error};

/// Grammars kept for later requests.
const CACHED: usize = 32;
/// llguidance recurses once per property of an object.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// Room for one alternative per tool.
const MAX_ALTERNATIVES: usize = 20_000;
/// Lexer work for one mask, about a third of a second. The first mask in a bare string with a length bound
/// needs several times llguidance's default, and running out would fail the reply halfway.
const LEXER_FUEL: u64 = 5_000_000;
/// The line breaks that may follow a thinking block.
const LINE_BREAKS: &str = r"/\n{1,2}/?";

/// A tool that a reply may call, and where the request defines it.
pub(super) type Callable = (Position, CustomTool);

/// One reply's place in a grammar.
pub(super) struct Grammar {
    matcher: Matcher,
    /// By tool name. Empty for a grammar without calls.
    pub parameters: Arc<HashMap<String, Parameters>>,
    tokens: usize,
    spent: Duration,
}

impl Drop for Grammar {
    fn drop(&mut self) {
        if self.tokens > 0 {
            tracing::debug!(tokens = self.tokens, spent = ?self.spent, "held a reply to its grammar");
        }
    }
}

impl Grammar {
    fn new(matcher: Matcher, parameters: Arc<HashMap<String, Parameters>>) -> Self {
        Self { matcher, parameters, tokens: 0, spent: Duration::ZERO }
    }

    fn timed<T>(&mut self, work: impl FnOnce(&mut Matcher) -> T) -> T {
        let start = Instant::now();
        let result = work(&mut self.matcher);
        self.spent += start.elapsed();
        result
    }

    /// A copy with a lexer of its own, so that replies neither wait for each other nor share its limits.
    fn fork(&self) -> Self {
        Self::new(self.matcher.deep_clone(), Arc::clone(&self.parameters))
    }

    pub fn restrict(&mut self, logits: &mut [f32]) -> Result<(), Error> {
        self.timed(|matcher| matcher.compute_mask_or_eos().map(|mask| apply(&mask, logits))).doing(failed)
    }

    pub fn forced(&mut self) -> Vec<Token> {
        if self.is_finished() { Vec::new() } else { self.timed(Matcher::compute_ff_tokens) }
    }

    pub fn accept(&mut self, token: Token) -> Result<(), Error> {
        self.tokens += 1;
        self.timed(|matcher| matcher.consume_token(token)).doing(failed)
    }

    /// Moves over bytes that were written before the grammar took hold, if it allows them.
    pub fn catch_up(&mut self, bytes: &[u8]) -> Result<bool, Error> {
        let tokens = self.matcher.tok_env().doing(failed)?.tok_trie().greedy_tokenize(bytes);
        let fits = self.matcher.validate_tokens(&tokens).doing(failed)? == tokens.len();
        if fits {
            self.matcher.consume_tokens(&tokens).doing(failed)?;
        }
        Ok(fits)
    }

    /// Whether nothing more may follow.
    pub fn is_finished(&self) -> bool {
        self.matcher.is_stopped() && !self.matcher.is_error()
    }
}

/// Goes by words of the mask, most of which allow all of their tokens or none.
fn apply(mask: &SimpleVob, logits: &mut [f32]) {
    for (logits, &allowed) in logits.chunks_mut(u32::BITS as usize).zip(mask.as_slice()) {
        match allowed {
            u32::MAX => {}
            0 => logits.fill(f32::NEG_INFINITY),
            _ => (logits.iter_mut().enumerate())
                .filter(|(bit, _)| allowed >> bit & 1 == 0)
                .for_each(|(_, logit)| *logit = f32::NEG_INFINITY),
        }
    }
}

fn failed() -> String {
    "cannot hold the reply to its schema".to_owned()
}

pub(super) struct Grammars {
    tokenizer: Arc<Tokenizer>,
    family: &'static Family,
    /// Built when first needed, since plain chat never does.
    factory: OnceLock<Result<ParserFactory, String>>,
    /// The most recently used comes first.
    cache: Mutex<VecDeque<(blake3::Hash, Arc<Mutex<Grammar>>)>>,
}

impl Grammars {
    pub fn new(tokenizer: Arc<Tokenizer>, family: &'static Family) -> Self {
        Self { tokenizer, family, factory: OnceLock::new(), cache: Mutex::default() }
    }

    /// One call, or with `parallel` several, to any of `tools`.
    pub fn calls(
        &self,
        tools: &[&Callable],
        parallel: bool,
        after_breaks: bool,
    ) -> Result<Grammar, ApiError> {
        let described: Vec<_> = tools.iter().map(|(_, it)| (&it.name, &it.input_schema, it.strict)).collect();
        self.cached(&json!(["calls", described, parallel, after_breaks]), || {
            let compile = |schemas: &[Schema]| {
                let names = tools.iter().map(|(_, tool)| tool.name.as_str());
                self.compile_calls(names.zip(schemas), parallel, after_breaks)
            };
            let schemas: Vec<_> = tools.iter().map(|(_, tool)| Schema::reduce(&tool.input_schema)).collect();
            let (schemas, grammar) = match compile(&schemas) {
                Ok(grammar) => (schemas, Ok(grammar)),
                Err(_) => {
                    let schemas =
                        tools.iter().map(|tool| self.fit_tool(tool)).collect::<Result<Vec<_>, _>>()?;
                    let grammar = compile(&schemas);
                    (schemas, grammar)
                }
            };
            for ((at, tool), schema) in tools.iter().zip(&schemas) {
                if tool.strict == Some(true) {
                    refuse_relaxed(
                        schema,
                        &format!("{at}.input_schema"),
                        &format!("strict tool `{}`", tool.name),
                    )?;
                } else if !schema.relaxed.is_empty() {
                    tracing::debug!(tool = tool.name, keywords = ?schema.relaxed, "not enforced");
                }
            }
            grammar.map_err(|why| too_complex("tools", &why))
        })
    }

    /// `opening` and then JSON that matches `format`, or with `may_call`, the start of a call instead.
    pub fn answer(
        &self,
        opening: &str,
        format: Option<&Value>,
        may_call: bool,
        after_breaks: bool,
    ) -> Result<Grammar, ApiError> {
        const PATH: &str = "output_config.format.schema";
        let compile = |schema: Option<&Schema>| {
            let (mut lark, family) = (Lark::new(&self.tokenizer), self.family);
            let json = schema.map_or_default(|schema| lark.json(&schema.root, schema));
            let mut options = vec![format!("{} {json}", lark.syntax(opening))];
            if may_call {
                // A call without a marker is JSON too, so only its herald tells it from the answer.
                options.extend(family.marker.map(|_| lark.syntax(&family.opening())));
                options.extend(family.herald.map(|herald| lark.syntax(herald)));
            }
            self.compile(lark, &lark::either(&options), after_breaks, HashMap::new())
        };
        self.cached(&json!(["answer", format, may_call, after_breaks]), || {
            let Some(format) = format else { return compile(None).map_err(ApiError::internal) };
            let schema = Schema::fit(format, |schema| compile(Some(schema)).map(drop));
            let schema = schema.map_err(|why| too_complex(PATH, &why))?;
            refuse_relaxed(&schema, PATH, "the output format")?;
            compile(Some(&schema)).map_err(|why| too_complex(PATH, &why))
        })
    }

    fn fit_tool(&self, (at, tool): &Callable) -> Result<Schema, ApiError> {
        let compile =
            |schema: &Schema| self.compile_calls([(tool.name.as_str(), schema)], false, false).map(drop);
        match Schema::fit(&tool.input_schema, compile) {
            Ok(schema) => Ok(schema),
            Err(why) if tool.strict == Some(true) => Err(too_complex(
                &format!("{at}.input_schema"),
                &format!("strict tool `{}`: {why}", tool.name),
            )),
            Err(_) => {
                tracing::warn!(
                    tool = tool.name,
                    "the schema does not compile; arguments are only held to be an object"
                );
                Ok(Schema::reduce(&json!({"type": "object"})))
            }
        }
    }

    fn compile_calls<'a>(
        &self,
        tools: impl IntoIterator<Item = (&'a str, &'a Schema)>,
        parallel: bool,
        after_breaks: bool,
    ) -> Result<Grammar, String> {
        let (mut lark, family) = (Lark::new(&self.tokenizer), self.family);
        let (mut options, mut parameters) = (Vec::new(), HashMap::new());
        for (name, schema) in tools {
            let (arguments, kinds) = lark.arguments(family.arguments, schema)?;
            options.push(format!("{} {} {arguments}", lark::string(name), lark.syntax(family.after_name)));
            parameters.insert(name.to_owned(), kinds);
        }
        let [open, before, after, close] =
            [family.open, family.before_name, family.after_arguments, family.close].map(|it| lark.syntax(it));
        let call = lark.rule(&format!("{before} {} {after}", lark::either(&options)));
        let more =
            family.between.filter(|_| parallel).map(|between| format!("({} {call})*", lark.syntax(between)));
        self.compile(
            lark,
            &format!("{open} {call} {} {close}", more.unwrap_or_default()),
            after_breaks,
            parameters,
        )
    }

    fn compile(
        &self,
        lark: Lark,
        start: &str,
        after_breaks: bool,
        parameters: HashMap<String, Parameters>,
    ) -> Result<Grammar, String> {
        let factory = self.factory.get_or_init(|| factory(&self.tokenizer)).as_ref()?;
        let text = lark.finish(&format!("{} {start}", if after_breaks { LINE_BREAKS } else { "" }));
        let parser =
            factory.create_parser(TopLevelGrammar::from_lark(text)).map_err(|why| why.to_string())?;
        Ok(Grammar::new(Matcher::new(Ok(parser)), Arc::new(parameters)))
    }

    fn cached(
        &self,
        key: &Value,
        compile: impl FnOnce() -> Result<Grammar, ApiError> + Send,
    ) -> Result<Grammar, ApiError> {
        let key = blake3::hash(key.to_string().as_bytes());
        let cache = || self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        let known = cache().iter().find(|(known, _)| *known == key).map(|(_, grammar)| Arc::clone(grammar));
        let grammar = match known {
            Some(grammar) => grammar,
            None => Arc::new(Mutex::new(on_large_stack(compile)?)),
        };
        let fork = grammar.lock().unwrap_or_else(PoisonError::into_inner).fork();
        let mut cache = cache();
        cache.retain(|(known, _)| *known != key);
        cache.push_front((key, grammar));
        cache.truncate(CACHED);
        Ok(fork)
    }
}

fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T, ApiError> + Send) -> Result<T, ApiError> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, work);
        let thread = thread.map_err(|why| ApiError::overloaded(format!("cannot start a thread: {why}")))?;
        thread.join().map_err(|_| ApiError::internal("the schema compiler failed"))?
    })
}

fn refuse_relaxed(schema: &Schema, path: &str, owner: &str) -> Result<(), ApiError> {
    let Some(relaxed) = schema.relaxed.first() else { return Ok(()) };
    let keyword = relaxed.rsplit('.').next().unwrap_or_default();
    Err(ApiError::invalid(format!("{path}{relaxed}: this `{keyword}` cannot be enforced for {owner}")))
}

fn too_complex(path: &str, why: &str) -> ApiError {
    // The compiler goes on to quote the grammar, which is ours and not the caller's.
    ApiError::invalid_at(
        path,
        format_args!("Schema cannot be compiled: {}", why.lines().next().unwrap_or_default()),
    )
}

fn factory(tokenizer: &Arc<Tokenizer>) -> Result<ParserFactory, String> {
    let words: Vec<_> = (0..tokenizer.size()).map(|token| tokenizer.bytes(token).to_vec()).collect();
    let end = *tokenizer.ends.first().ok_or("the model has no token that ends a reply")?;
    let trie = TokTrie::from(&TokRxInfo::new(tokenizer.size(), end), &words).with_eos_tokens(&tokenizer.ends);
    let tokens: TokEnv = Arc::new(Tokens { trie, tokenizer: Arc::clone(tokenizer) });
    let mut factory = ParserFactory::new_simple(&tokens).map_err(|why| why.to_string())?;
    let limits = factory.quiet().limits_mut();
    limits.max_items_in_row = MAX_ALTERNATIVES;
    limits.step_lexer_fuel = LEXER_FUEL;
    // Otherwise errors quote the reply, and would put it in the log.
    limits.verbose_errors = false;
    Ok(factory)
}

/// The model's own tokenizer, so that forced text is split as the model would split it.
struct Tokens {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| self.tokenizer.continuation(text))
    }
}
