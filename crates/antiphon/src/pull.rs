//! `antiphon pull`, and the progress display for every command that fetches a model.

use std::io::Write;
use std::time::Duration;

use antiphon_engine::source::{self, Fetched, Progress};
use indicatif::{ProgressBar, ProgressStyle};

const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left";
const SPINNER: &str = "{msg} {spinner} {elapsed}";

#[derive(clap::Args)]
#[command(after_help = "Examples:
  antiphon pull
  antiphon pull HuggingFaceTB/SmolLM2-360M-Instruct:q8_0
  antiphon pull ./folder-of-safetensors")]
pub struct Args {
    /// A GGUF file, a folder, or a Hugging Face repository; the last two may end in :QUANT
    #[arg(default_value = source::DEFAULT_MODEL)]
    spec: String,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let model = fetch(&args.spec)?;
    Ok(writeln!(std::io::stdout(), "{}", model.path.display())?)
}

/// Blocks until the model is ready. Shows a bar on a terminal, and one line for each step in a log.
pub fn fetch(spec: &str) -> anyhow::Result<Fetched> {
    let (counted, uncounted) = (ProgressStyle::with_template(BAR)?, ProgressStyle::with_template(SPINNER)?);
    let display = ProgressBar::no_length();
    let bar = display.clone();
    let fetched = source::fetch(spec, move |progress| {
        let (step, amounts) = match progress {
            Progress::Waiting => ("Waiting for another process that is fetching this model".into(), None),
            Progress::Downloading { file, done, total } => {
                (format!("Downloading {}", file.escape_debug()), Some((done, total)))
            }
            Progress::Converting { done, total } => ("Converting to GGUF".into(), Some((done, total))),
            Progress::Quantising { to } => (format!("Quantising to {to}"), None),
        };
        if bar.message() != step {
            if bar.is_hidden() {
                eprintln!("{step}");
            }
            bar.set_style(if amounts.is_some() { &counted } else { &uncounted }.clone());
            bar.set_message(step);
            bar.reset();
            bar.enable_steady_tick(Duration::from_millis(100));
        }
        if let Some((done, total)) = amounts {
            bar.set_length(total);
            bar.set_position(done);
        }
    });
    display.finish_and_clear();
    Ok(fetched?)
}
