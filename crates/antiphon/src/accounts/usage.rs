//! `antiphon usage`: what a server's callers have spent.

use std::collections::HashMap;

use antiphon_server::{Dimension, Spent, UsageQuery, UsageRow};
use anyhow::ensure;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::civil::Date;
use serde_json::json;

use super::{Store, table};
use crate::terminal;

const EXAMPLES: &str = "\
Examples:
  antiphon usage
  antiphon usage --by user --since 2027-01-01
  antiphon usage --by day,key,model,user --json";

const DIMENSIONS: [Dimension; 4] = [Dimension::Day, Dimension::Key, Dimension::Model, Dimension::User];
const SUMS: [&str; 6] = ["REQUESTS", "INPUT", "CACHE WRITE", "CACHE READ", "OUTPUT", "DOLLARS"];

/// Show the tokens and cost that a server has recorded
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// What to keep apart; `user` is a request's metadata.user_id
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "key,model")]
    #[arg(value_parser = dimension())]
    by: Vec<Dimension>,
    /// The first day, in UTC
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<Date>,
    /// The last day, in UTC
    #[arg(long, value_name = "YYYY-MM-DD")]
    until: Option<Date>,
    /// Print one JSON object for each row
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    store: Store,
}

/// The names of keys, by id.
type Names = HashMap<String, String>;

pub async fn run(args: Args) -> anyhow::Result<()> {
    let Args { by, since, until, json, store } = args;
    ensure!(since.zip(until).is_none_or(|(since, until)| since <= until), "--since is after --until");
    let accounts = store.open().await?;
    let rows = accounts.database.usage(UsageQuery { by: by.clone(), since, until }).await?;
    let names: Names = accounts.keys.list().into_iter().map(|key| (key.id, key.grant.name)).collect();
    if json {
        rows.iter().try_for_each(|row| terminal::print_json_line(&describe(&by, row, &names)))?;
    } else if rows.is_empty() {
        terminal::note(&format!("No such usage is recorded in {}.", accounts.folder.display()));
    } else {
        table::print(&tabulate(&by, rows, &names), by.len())?;
    }
    Ok(())
}

fn dimension() -> impl TypedValueParser<Value = Dimension> {
    PossibleValuesParser::new(DIMENSIONS.map(Dimension::name))
        .try_map(|name| DIMENSIONS.into_iter().find(|it| it.name() == name).ok_or("no such column"))
}

fn describe(by: &[Dimension], row: &UsageRow, names: &Names) -> serde_json::Value {
    let mut object = json!(row.spent);
    for (dimension, label) in by.iter().zip(&row.labels) {
        object[dimension.name()] = json!(label);
        if *dimension == Dimension::Key {
            object["key_name"] = json!(names.get(label));
        }
    }
    object
}

fn tabulate(by: &[Dimension], rows: Vec<UsageRow>, names: &Names) -> Vec<Vec<String>> {
    let head = by.iter().map(|by| by.name().to_uppercase()).chain(SUMS.map(String::from));
    let (mut lines, mut total) = (vec![head.collect()], Spent::default());
    let show = |(by, label): (&Dimension, String)| match names.get(&label) {
        Some(name) if *by == Dimension::Key => format!("{label} ({name})"),
        _ if label.is_empty() => "-".into(),
        _ => label,
    };
    for UsageRow { labels, spent } in rows {
        total += spent;
        lines.push(by.iter().zip(labels).map(show).chain(sums(spent)).collect());
    }
    let blanks = by.iter().skip(1).map(|_| String::new());
    lines.push(["total".into()].into_iter().chain(blanks).chain(sums(total)).collect());
    lines
}

fn sums(spent: Spent) -> impl Iterator<Item = String> {
    let Spent { requests, input_tokens, cache_write_tokens, cache_read_tokens, output_tokens, dollars } =
        spent;
    let counts = [requests, input_tokens, cache_write_tokens, cache_read_tokens, output_tokens];
    let dollars = dollars.map_or("-".into(), |dollars| format!("{dollars:.4}"));
    counts.into_iter().map(|count| count.to_string()).chain([dollars])
}
