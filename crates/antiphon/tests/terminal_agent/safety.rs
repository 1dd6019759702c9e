use crate::*;

#[test]
fn without_a_terminal_what_needs_leave_is_denied_and_the_flag_is_named() {
    let calls = bash("touch ran").calls("write", json!({"path": "ran", "content": ""}));
    let scene = Scene::new([calls.calls("read", json!({"path": "link"})), done()]);
    scene.write("../secret", "hush");
    for link in ["link", "AGENTS.md"] {
        std::os::unix::fs::symlink("../secret", scene.path(link)).unwrap();
    }
    scene.succeed(&["Go"]);
    let denied = |flag| format!("!Not run: it needs the user's permission (--allow {flag})");
    assert_eq!(scene.results(), ["bash", "write", "outside"].map(denied));
    assert!(!scene.path("ran").exists() && !json!(scene.server.requests()).to_string().contains("hush"));
}

#[test]
fn only_the_users_own_config_grants_anything() {
    let scene = Scene::new([bash("touch ran"), done()]);
    let settings = "[agent]\nallow = ['bash']\n";
    for name in ["config.toml", "antiphon.toml", "antiphon/config.toml", ".config/antiphon/config.toml"] {
        scene.write(name, &format!("{settings}mcp.x.command = ['touch', 'ran']"));
    }
    scene.succeed(&["Go"]);
    assert!(!scene.path("ran").exists());

    scene.configure(settings);
    [bash("touch ran"), done()].into_iter().for_each(|reply| scene.server.push(reply));
    scene.succeed(&["Go"]);
    assert!(scene.path("ran").exists());
}

#[test]
fn a_command_does_not_inherit_the_key() {
    let scene = Scene::new([bash("env"), done()]);
    finish(
        scene
            .command(&["--allow", "bash", "Go"])
            .env("ANTHROPIC_AUTH_TOKEN", KEY)
            .env("ANTIPHON_API_KEY", KEY),
    );
    assert!(scene.results()[0].contains("HOME=") && !scene.results()[0].contains(KEY));
}

#[test]
fn no_escape_code_gets_out() {
    let codes = "\x1b]0;title\x07\u{9b}2J &#27;[H";
    for flags in [&[][..], &["--json"]] {
        let reading = Reply::new().says(codes).calls("read", json!({"path": codes}));
        let scene = Scene::new([reading, Reply::new().says(codes)]);
        scene.write(codes, codes);
        let Ended { code, stdout, stderr } = scene.run(&[flags, &["Go"]].concat());
        assert_eq!((code, scene.results()), (0, vec![codes.to_owned()]));
        assert!(
            stdout.contains("title")
                && !(stdout + &stderr).contains(|it: char| it.is_control() && it != '\n')
        );
    }
}
