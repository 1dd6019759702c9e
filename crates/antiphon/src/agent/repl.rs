//! The interactive agent: read a task, work on it, and ask again.

use std::process::ExitCode;
use std::sync::Arc;

use antiphon_agent::Client;

use super::conversation::{Audience, Conversation};
use super::ui::{Editor, Unechoed, View};
use super::{Gate, Setup, Start};

const HELP: &str = "Enter sends. Alt-Enter or Ctrl-J starts a new line. Up and Ctrl-R find earlier tasks.
Ctrl-C stops a turn. Ctrl-D or /exit leaves. /new starts a fresh conversation.";

pub async fn run(start: Start, client: Client) -> anyhow::Result<ExitCode> {
    let Start { config, folder, shelf, mut resumed } = start;
    let mut gate = Gate::new(Arc::clone(&folder), &config);
    let mut editor = Editor::new(shelf.path("tasks.txt")?)?;
    let version = env!("CARGO_PKG_VERSION");
    View::new().note(&format!("antiphon {version} in {} · /help for keys", folder.root().display()))?;
    if let Some(saved) = &resumed {
        View::new().recap(saved)?;
    }

    // The user types while the server is asked about its model and the MCP servers start.
    let mut preparing = tokio::spawn(Setup::prepare(client, config, folder));
    let (mut setup, mut conversation) = (None, None::<Conversation>);
    while let Some(line) = tokio::task::block_in_place(|| editor.read())? {
        let mut view = View::new();
        match line.trim() {
            "" => {}
            "/exit" => break,
            "/help" => view.note(HELP)?,
            "/new" => {
                (conversation, resumed) = (None, None);
                view.note("A fresh conversation.")?;
            }
            word if word.strip_prefix('/').is_some_and(|it| it.chars().all(char::is_alphabetic)) => {
                view.note(&format!("There is no {word}. Try /help."))?;
            }
            task => {
                let _quiet = Unechoed::new();
                let setup = match &mut setup {
                    Some(setup) => setup,
                    None => tokio::select! {
                        prepared = &mut preparing => setup.insert(prepared??),
                        _ = tokio::signal::ctrl_c() => continue,
                    },
                };
                let conversation = match &mut conversation {
                    Some(conversation) => conversation,
                    None => {
                        let saved = resumed.take().map_or_else(|| shelf.create(), Ok)?;
                        conversation.insert(Conversation::new(setup, saved))
                    }
                };
                conversation.turn(task, &mut gate, &mut Audience::Person(view.into())).await?;
            }
        }
    }
    if let Some(conversation) = conversation {
        View::new().note(&format!("To go on: antiphon agent --resume {}", conversation.id()))?;
    }
    Ok(ExitCode::SUCCESS)
}
