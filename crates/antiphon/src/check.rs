//! `antiphon check`: would the hosted API accept this request, and what would its cache do with it?

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use antiphon_protocol::signature::{self, Signature};
use antiphon_protocol::{
    ApiError, ApiVersion, Block, Body, CacheKeys, CachePlan, Cause, Context, Difference, Earlier, Endpoint,
    ErrorKind, Estimate, Excerpt, Fingerprint, Ledger, Miss, ModelTable, Relation, Request, Rules, Tier,
    Usage, Validated,
};
use anyhow::Context as _;

use crate::input::{self, MAX_BODY_BYTES, read_bounded};
use crate::terminal;

/// The exit code when there is no verdict, as for a bad flag.
const TROUBLE: u8 = 2;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  antiphon check body.json
  antiphon check turn-2.json turn-1.json
  antiphon check --api-version 2026-10-21 --beta compact-2026-09-04 - < body.json")]
pub struct Args {
    /// The request body, or - for stdin
    file: PathBuf,
    /// The request sent before it, to see what survives in the prompt cache
    previous: Option<PathBuf>,
    /// The anthropic-version header
    #[arg(long, value_name = "DATE", default_value_t)]
    api_version: ApiVersion,
    /// The anthropic-beta header: names with commas between them
    #[arg(long, value_name = "LIST")]
    beta: Vec<String>,
    /// Judge the body as a request to count_tokens
    #[arg(long, conflicts_with = "previous")]
    count_tokens: bool,
    /// A TOML file that adds to the table of Claude models, or changes it
    #[arg(long, value_name = "FILE", env = "ANTIPHON_MODEL_TABLE")]
    model_table: Option<PathBuf>,
}

/// Exits with 0 if the request would be accepted, 1 if not, and 2 if that could not be found out.
pub fn run(args: &Args) -> ExitCode {
    let mut report = Vec::new();
    let outcome = check(args, &mut report);
    // The exit code is the verdict, even if the reader has gone.
    let _ = report.iter().try_for_each(|line| writeln!(std::io::stdout(), "{}", printable(line)));
    outcome.unwrap_or_else(|error| {
        terminal::note(&format!("error: {error:#}"));
        ExitCode::from(TROUBLE)
    })
}

fn check(args: &Args, report: &mut Vec<String>) -> anyhow::Result<ExitCode> {
    let table = input::model_table(args.model_table.as_deref())?;
    let endpoint = if args.count_tokens { Endpoint::CountTokens } else { Endpoint::Messages };
    let context = Context { endpoint, version: args.api_version, betas: args.beta.iter().collect() };

    let mut notes = Vec::new();
    let verdict = judge(&read_bounded(&args.file)?, &table, &context, &mut notes);
    let request = match verdict {
        Ok(request) => request,
        Err(error) => {
            let code = error.error_code().map_or_default(|code| format!(" ({code})"));
            report.push(format!("refused: {} {}{code}: {error}", error.status(), error.kind));
            report.append(&mut notes);
            return Ok(ExitCode::FAILURE);
        }
    };
    report.push("accepted".into());
    report.append(&mut notes);
    if endpoint == Endpoint::Messages {
        let previous = args.previous.as_deref().map(|path| {
            judge(&read_bounded(path)?, &table, &context, &mut Vec::new())
                .with_context(|| format!("{} would be refused, so it caches nothing", path.display()))
        });
        forecast(&request, previous.transpose()?.as_ref(), &table, report);
    }
    Ok(ExitCode::SUCCESS)
}

fn judge(
    bytes: &[u8],
    table: &ModelTable,
    context: &Context,
    notes: &mut Vec<String>,
) -> Result<Request, ApiError> {
    if bytes.len() > MAX_BODY_BYTES {
        let message = format!("Request exceeds the maximum allowed size of {} MB", MAX_BODY_BYTES >> 20);
        return Err(ApiError::new(ErrorKind::RequestTooLarge, message));
    }
    let body = Body::parse(bytes)?;
    let rules = Rules::hosted(table, body.model());
    if let Rules::General = rules {
        let why =
            if table.is_retired(body.model()) { "is retired (404)" } else { "is not in the model table" };
        notes.push(format!("note: {:.100} {why}, so only the general rules were applied", body.model()));
    }
    for beta in context.betas.unknown() {
        notes.push(format!(
            "note: the fields of beta {beta} are not known here, so unknown fields were let through"
        ));
    }
    let Validated { request, ignored } = body.validate(context, rules)?;
    notes.extend(ignored.iter().map(|path| format!("note: {path} was not checked")));
    // Our own servers take these signatures, so the validator does.
    let is_ours = |signature: &str| signature::open(signature) != Signature::Foreign;
    let local_thinking = request.blocks().find_map(|(position, block)| match block {
        Block::Thinking(thinking) if thinking.signature.as_deref().is_some_and(is_ours) => Some(position),
        _ => None,
    });
    match local_thinking {
        Some(at) => {
            Err(ApiError::invalid_at(at, "Invalid `signature` in `thinking` block: antiphon made it"))
        }
        None => Ok(request),
    }
}

/// Sends the requests through an empty ledger, one right after the other.
fn forecast(request: &Request, previous: Option<&Request>, table: &ModelTable, report: &mut Vec<String>) {
    let rules = |request: &Request| Rules::hosted(table, &request.model);
    let model = table.get(&request.model);
    let (mut ledger, now) = (Ledger::default(), Instant::now());
    let mut send = |request: &Request| {
        let id = table.get(&request.model).map_or(&request.model, |model| &model.id);
        let (keys, tokens) =
            (CacheKeys::new("", id, request, rules(request)), Estimate::new(request, rules(request)));
        let plan = ledger.plan(&keys, now, |position| tokens.up_to(position));
        let usage = ledger.settle(&plan, "", tokens.total(), plan.read_tokens());
        let print =
            Fingerprint::new(&keys, id, request, rules(request)).with_text(id, request, rules(request));
        (plan, usage, print, keys.minimum())
    };
    let previous = previous.map(&mut send);
    let (plan, usage, print, minimum) = send(request);
    let misses = previous.map(|(_, earlier_usage, earlier, _)| {
        compare(print.difference(&earlier), report);
        let outcome = Earlier { usage: &earlier_usage, age: Duration::ZERO, answered: true };
        print.compare(&earlier, Relation::Predecessor).misses(outcome, &usage)
    });
    let cost = model.map_or_default(|model| format!("; about ${:.4}", model.prices.cost(&usage)));
    report.push(format!("prompt: {}{cost}", split(&plan, &usage)));
    if let Some(model) = model.filter(|model| usage.prompt_tokens() > model.context_window) {
        report.push(format!("warning: the prompt may not fit the window of {} tokens", model.context_window));
    }
    for mark in &plan.too_short {
        let cause = Cause::TooShort { position: mark.position, tokens: mark.tokens, minimum };
        report.push(format!("warning: {cause}"));
    }
    for Miss { tokens, cause } in misses.into_iter().flatten() {
        report.push(format!("miss: about {tokens} tokens: {cause} {}", cause.advice()));
    }
}

fn split(plan: &CachePlan, usage: &Usage) -> String {
    let up_to = plan.read.as_ref().map_or_default(|read| format!(" (up to {})", read.position));
    let (total, read, written) = (usage.prompt_tokens(), usage.cache_read(), usage.cache_written());
    format!("about {total} tokens: {read} read{up_to}, {written} written, {} uncached", usage.input_tokens)
}

fn compare(difference: Option<Difference>, report: &mut Vec<String>) {
    for tier in [Tier::Tools, Tier::System, Tier::Messages] {
        let Some(difference) = difference.as_ref().filter(|difference| difference.tier <= tier) else {
            report.push(format!("{tier}: kept"));
            continue;
        };
        if difference.tier < tier {
            report.push(format!("{tier}: lost"));
            continue;
        }
        report.push(format!("{tier}: lost from {}", difference.path));
        if let Some(Excerpt { lead, removed, added, trail }) = &difference.excerpt {
            report.extend([format!("  - {lead}{removed}{trail}"), format!("  + {lead}{added}{trail}")]);
        }
    }
}

/// Keeps a request's text from steering the terminal.
fn printable(line: &str) -> String {
    line.chars()
        .map(|char| if char.is_control() { char.escape_default().to_string() } else { char.into() })
        .collect()
}
