#[tokio::main]
async fn main() -> antiphon_client::Result<()> {
    println!("{}", antiphon_client::Client::from_env()?.model("claude-sonnet-5-6").ask("Hello").await?);
    Ok(())
}
