//! `antiphon serve`: turns settings into a running server.

/// The flags of `antiphon serve`.
#[derive(clap::Args)]
pub struct Args {}

pub async fn run(_: Args) -> anyhow::Result<()> {
    anyhow::bail!("this build has no backend to serve")
}
