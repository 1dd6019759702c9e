//! A test of an agent, with no key and no network. In your crate, `main` is a `#[tokio::test]`.
//! The server applies the API's own rules, so the test fails where a real call would.

use antiphon_agent::Agent;
use antiphon_server::Script;
use serde_json::json;

/// The weather in a city right now.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Weather {
    city: String,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let server = Script::new().calls("weather", json!({"city": "Paris"})).says("Yes.").serve().await?;
    let weather = async |at: Weather| anyhow::Ok(format!("Rain in {}", at.city));
    let mut agent = Agent::new(server.model()).tool("weather", weather);

    assert_eq!(agent.run("Umbrella?").await?.text(), "Yes.");
    assert!(json!(server.requests()[1]).to_string().contains("Rain in Paris"));
    println!("passed");
    Ok(())
}
