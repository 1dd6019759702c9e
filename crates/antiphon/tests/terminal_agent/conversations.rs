use rustix::process::{Pid, Signal, kill_process};

use crate::*;

#[test]
fn after_an_interrupt_or_a_kill_the_child_is_gone_and_every_call_has_its_result() {
    for (signal, code) in [(Signal::INT, Some(130)), (Signal::KILL, None)] {
        let slow = json!({"command": "sleep 60 & echo $! >pid; touch started; wait"});
        let calls = bash("echo one").calls("bash", slow).calls("bash", json!({"command": "touch third"}));
        let scene = Scene::new([calls, done()]);
        let mut agent = scene.command(&["--allow", "bash", "Go"]).spawn().unwrap();
        eventually(|| scene.path("started").exists());
        kill_process(Pid::from_child(&agent), signal).unwrap();
        assert_eq!(agent.wait().unwrap().code(), code);
        scene.assert_killed();

        scene.succeed(&["--continue"]);
        let expected = [
            "one\n",
            "!Interrupted: this call started, but the run stopped before it finished. It may have had effects.",
            "!Not run: the run was interrupted before this call started.",
        ];
        assert_eq!(scene.results(), expected);
        assert!(!scene.path("third").exists());
    }
}

#[test]
fn a_conversation_is_resumed_by_its_id_from_the_cache() {
    let scene = Scene::new([done().times(3)]);
    let end = |arguments: &[&str]| {
        let ended = scene.run(&[&["--json"], arguments].concat());
        serde_json::from_str::<Value>(ended.stdout.lines().last().unwrap()).unwrap()
    };
    let first = end(&[&"word ".repeat(2000)]);
    end(&["Another"]);
    let again = end(&["--resume", first["conversation"].as_str().unwrap(), "More"]);
    // All but the few tokens that follow the last block.
    let unread = first["prompt_tokens"].as_u64().unwrap() - again["cache_read_tokens"].as_u64().unwrap();
    assert!(unread < 10, "{first} {again}");
    assert_eq!(scene.server.requests()[2].messages.len(), 3);
}

#[test]
fn a_long_task_is_compacted_to_stay_inside_a_window_of_8k() {
    let reading = |page: u64| call("read", json!({"path": "long", "line": page * 100}));
    let scene =
        Scene::with_window(8192, (0..5).map(reading).chain([Reply::new().says("Only words."), done()]));
    scene.write("long", &"some words, and then some more\n".repeat(5000));
    let ended = scene.succeed(&["Read it all"]);
    assert!(ended.stderr.contains("Summarised older turns"), "{}", ended.stderr);
    let requests = scene.server.requests();
    assert_eq!(requests.len(), 7, "the server refused none");
    let opening = requests[6].messages[0].content.text();
    assert!(opening.contains("Only words.") && opening.ends_with("Read it all"), "{opening}");
}
