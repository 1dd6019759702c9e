//! The tool loop.

use antiphon_agent::{Agent, Client};

/// The weather in a city right now.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Weather {
    city: String,
}

async fn weather(at: Weather) -> anyhow::Result<String> {
    eprintln!("looking up {}", at.city);
    Ok(format!("Rain in {}", at.city))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let model = Client::from_env()?.model("claude-sonnet-5-6");
    let mut agent = Agent::new(model).tool("weather", weather);
    println!("{}", agent.run("Do I need an umbrella in Paris?").await?);
    Ok(())
}
