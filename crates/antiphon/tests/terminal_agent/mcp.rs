use std::io::{BufRead, BufReader};

use crate::*;

/// A server on the official Python SDK, with a tool that says back a header. It prints its port first.
const HTTP_SERVER: &str = r#"
import socket, uvicorn
from mcp.server.mcpserver import Context, MCPServer
server = MCPServer("test")
@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers.get(name, "absent")
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
"#;

fn python() -> String {
    std::env::var("ANTIPHON_TEST_MCP").expect("ANTIPHON_TEST_MCP names a Python that has mcp-server-time")
}

#[test]
#[ignore = "needs mcp-server-time from PyPI"]
fn a_published_server_works_over_stdio_once_it_is_allowed() {
    let zones = |from| json!({"source_timezone": from, "time": "12:00", "target_timezone": "Asia/Tokyo"});
    let calls = || call("clock__convert_time", zones("UTC")).calls("clock__convert_time", zones("Atlantis"));
    let scene = Scene::new([calls(), done()]);
    scene.configure(&format!("[agent.mcp.clock]\ncommand = [{:?}, '-m', 'mcp_server_time']", python()));
    // Python would run this instead, if the server were started in the working folder.
    scene.write("mcp_server_time.py", "raise SystemExit('from the working folder')");
    scene.succeed(&["--allow", "mcp", "--tools", "clock", "Go"]);
    assert_eq!(tool_names(&scene.server.requests()[0]), "clock__convert_time clock__get_current_time");
    let results = scene.results();
    assert!(results[0].contains("T21:00:00+09:00") && results[1].starts_with('!'), "{results:?}");

    [calls(), done()].into_iter().for_each(|reply| scene.server.push(reply));
    scene.succeed(&["Go"]);
    assert!(scene.results()[0].ends_with("(--allow mcp)"));
}

#[test]
#[ignore = "needs the MCP SDK from PyPI"]
fn a_server_on_the_published_sdk_works_over_http_and_gets_only_its_own_key() {
    let mut server =
        Command::new(python()).args(["-c", HTTP_SERVER]).env_clear().stdout(Stdio::piped()).spawn().unwrap();
    let port = BufReader::new(server.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let calls = call("web__header", json!({"name": "authorization"}))
        .calls("web__header", json!({"name": "x-api-key"}));
    let scene = Scene::new([calls, done()]);
    scene.configure(&format!(
        "[agent.mcp.web]\nurl = 'http://127.0.0.1:{port}/mcp'\nheaders.Authorization = 'Bearer own'"
    ));
    let ended = scene.run(&["--allow", "mcp", "Go"]);
    server.kill().unwrap();
    server.wait().unwrap();
    assert_eq!(ended.code, 0, "{ended:?}");
    assert_eq!(scene.results(), ["Bearer own", "absent"]);
}

#[test]
fn a_server_that_fails_to_start_is_named_with_its_last_words() {
    let scene = Scene::new([]);
    scene.configure("[agent.mcp.broken]\ncommand = ['sh', '-c', 'echo \"key: [$ANTHROPIC_API_KEY]\" >&2']");
    let Ended { code, stderr, .. } = scene.run(&["Go"]);
    assert!(
        code == 1 && stderr.starts_with("error: MCP server \"broken\": ") && stderr.ends_with("key: []\n"),
        "{stderr}"
    );
}

#[test]
fn a_server_that_hangs_up_is_named_without_the_key_in_its_url() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || listener.incoming().for_each(drop));
    let scene = Scene::new([]);
    scene.configure(&format!("[agent.mcp.web]\nurl = 'http://{address}/(mcp)?key=hunter2'"));
    let Ended { code, stderr, .. } = scene.run(&["Go"]);
    assert!(code == 1 && stderr.starts_with("error: MCP server \"web\": "), "{stderr}");
    assert!(!stderr.contains("hunter2"), "{stderr}");
}
