//! Runs an example as a user would, against a script.

use antiphon_server::ScriptServer;

/// What the example prints. `cargo test` builds the examples unless it is told which targets to build.
pub async fn run_example(name: &str, arguments: &[&str], server: &ScriptServer) -> String {
    let test = std::env::current_exe().unwrap();
    let examples = test.ancestors().map(|folder| folder.join("examples")).find(|folder| folder.is_dir());
    let mut command = std::process::Command::new(examples.unwrap().join(name));
    command.args(arguments).env_clear().env("ANTHROPIC_BASE_URL", server.url());
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap();
    let output = output.expect("the examples are built");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(server.remaining(), 0);
    String::from_utf8(output.stdout).unwrap()
}
