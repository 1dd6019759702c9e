//! `antiphon completions`: the script that teaches a shell this command's flags.

use std::io::Write;

use clap_complete::Shell;

/// Print a script that makes a shell complete commands and flags
#[derive(clap::Args)]
#[command(after_help = "Examples:
  source <(antiphon completions bash)
  antiphon completions zsh > ~/.zfunc/_antiphon
  antiphon completions fish > ~/.config/fish/completions/antiphon.fish")]
pub struct Args {
    /// The shell that it is for
    shell: Shell,
}

pub fn run(args: &Args, mut command: clap::Command) -> anyhow::Result<()> {
    // The generator panics if it cannot write, as when the reader of a pipe has left.
    let (name, mut script) = (command.get_name().to_owned(), Vec::new());
    clap_complete::generate(args.shell, &mut command, name, &mut script);
    Ok(std::io::stdout().write_all(&script)?)
}
