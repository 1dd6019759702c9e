//! Holds the manual's examples and links against the code. `checks/manual.py` runs its Python.

use std::ffi::OsStr;
use std::fs;
use std::mem::take;
use std::path::{Path, PathBuf};

use antiphon_protocol::{ModelTable, Request};
use antiphon_server::Script;
use anyhow::ensure;
use clap::{CommandFactory, Parser};
use pulldown_cmark::{Event, Tag};
use serde_json::Value;

use crate::config::File;
use crate::{Command, agent, serve};

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn read(path: &Path) -> String {
    fs::read_to_string(path).unwrap().replace("\r\n", "\n")
}

fn files(folder: &str, extension: &str) -> Vec<PathBuf> {
    let paths = ignore::Walk::new(root().join(folder)).map(|entry| entry.unwrap().into_path());
    paths.filter(|path| path.extension() == Some(OsStr::new(extension))).collect()
}

fn pages() -> Vec<PathBuf> {
    let mut pages = files("docs", "md");
    pages.extend(["README.md", "README.zh-CN.md", "ARCHITECTURE.md"].map(|name| root().join(name)));
    pages
}

/// Gives `check` every fenced block in that language. There must be one at least.
fn check_blocks(language: &str, check: impl Fn(&str) -> anyhow::Result<()>) {
    let fence = format!("```{language}\n");
    let mut count = 0;
    for page in pages() {
        for rest in read(&page).split(fence.as_str()).skip(1) {
            let (block, _) = rest.split_once("```").unwrap();
            if let Err(fault) = check(block) {
                panic!("{}: {fault:#}\n{block}", page.display());
            }
            count += 1;
        }
    }
    assert!(count > 0, "the manual has no {language} block");
}

/// The words of each simple command in a script. What is quoted stays one word.
fn commands(script: &str) -> Vec<Vec<String>> {
    let script = script.replace("\\\n", " ");
    let mut letters = script.chars();
    let (mut commands, mut words, mut word) = (Vec::new(), Vec::new(), String::new());
    while let Some(letter) = letters.next() {
        if letter == '\'' || letter == '"' {
            word.extend(letters.by_ref().take_while(|&it| it != letter));
        } else if " \n#|&;<>()".contains(letter) {
            if !word.is_empty() {
                words.push(take(&mut word));
            }
            if letter == '#' {
                _ = letters.find(|&it| it == '\n');
            }
            if letter != ' ' {
                commands.push(take(&mut words));
            }
        } else {
            word.push(letter);
        }
    }
    commands
}

/// Rust without its indentation and the marks of doc comments, so that a doctest reads like any code.
fn bare(code: &str) -> String {
    let lines = code.lines().map(|line| line.trim().trim_start_matches(['/', '!']).trim());
    lines.collect::<Vec<_>>().join("\n")
}

/// The anchors that GitHub gives to a page's headings.
fn anchors(page: &Path) -> Vec<String> {
    let is_dropped = |letter: char| !letter.is_alphanumeric() && !"-_".contains(letter);
    let anchor = |title: &str| title.to_lowercase().replace(' ', "-").replace(is_dropped, "");
    let text = read(page);
    let headings = text.lines().filter(|line| line.starts_with('#'));
    headings.map(|line| anchor(line.trim_start_matches('#').trim())).collect()
}

#[test]
fn command_lines_parse() {
    assert_eq!(commands("a 'b | c' \\\n d | e # f's\n"), [vec!["a", "b | c", "d"], vec!["e"]]);
    check_blocks("sh", |block| {
        for command in commands(block) {
            let words: Vec<_> = command.iter().skip_while(|word| word.contains('=')).collect();
            if words.first().is_some_and(|program| Path::new(program).ends_with("antiphon")) {
                Command::try_parse_from(words)?;
            }
        }
        Ok(())
    });
}

#[test]
fn settings_are_accepted() {
    check_blocks("toml", |block| {
        if block.starts_with("[dependencies]") {
            _ = toml::from_str::<toml::Table>(block)?;
        } else if block.contains("[[model]]") {
            _ = ModelTable::builtin().extended(block)?;
        } else {
            let file = File::parse(block)?;
            agent::Config::default().over(file.agent.clone(), &file.folder)?;
            serve::Config::default().with_file(file)?;
        }
        Ok(())
    });
}

#[test]
fn json_is_a_script_or_the_lines_of_a_batch() {
    check_blocks("json", |block| {
        if block.starts_with('[') {
            _ = Script::from_json(block)?;
            return Ok(());
        }
        for line in block.lines() {
            let item: Value = serde_json::from_str(line)?;
            _ = serde_json::from_value::<Request>(item.get("params").unwrap_or(&item).clone())?;
        }
        Ok(())
    });
}

#[test]
fn rust_is_an_excerpt_of_code_that_is_compiled() {
    let sources: Vec<_> = files("crates", "rs").iter().map(|path| bare(&read(path))).collect();
    check_blocks("rust", |block| {
        let excerpt = bare(block);
        ensure!(sources.iter().any(|it| it.contains(&excerpt)), "no example or doctest holds this");
        Ok(())
    });
}

#[test]
fn links_lead_to_a_file_and_a_heading() {
    for page in pages() {
        let text = read(&page);
        for event in pulldown_cmark::Parser::new(&text) {
            let Event::Start(Tag::Link { dest_url, .. }) = event else { continue };
            let link: &str = &dest_url;
            if link.contains("://") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            assert!(target.exists(), "{}: {link} is no file", page.display());
            let is_found = anchor.is_empty() || anchors(&target).iter().any(|it| it == anchor);
            assert!(is_found, "{}: {link} is no heading", page.display());
        }
    }
}

#[test]
fn every_flag_of_serve_is_on_the_configuration_page() {
    let page = read(&root().join("docs/configuration.md"));
    let command = Command::command();
    let arguments = command.find_subcommand("serve").unwrap().get_arguments();
    for flag in arguments.filter_map(|argument| argument.get_long()) {
        let spellings = [format!("`{flag}`"), format!("`--{flag}`")];
        assert!(spellings.iter().any(|it| page.contains(it.as_str())), "--{flag} is missing");
    }
}
