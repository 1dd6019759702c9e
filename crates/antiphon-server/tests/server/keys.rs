//! Stored keys, and the database that they are in.

use std::assert_matches;
use std::fs;

use antiphon_server::{Database, Grant, StoreError};
use serde_json::json;
use tempfile::TempDir;

use crate::accounts::{Site, becomes};
use crate::fake::MODEL;
use crate::http::{ask, logged};

#[tokio::test]
async fn keys_take_effect_while_the_server_runs_and_revoking_the_last_leaves_it_closed() {
    let site = Site::new().await;
    site.ask(&site.rig.http).await.ok().await;
    let (first, http) = site.key(Grant { models: vec!["other".into()], ..Grant::default() }).await;
    site.ask(&http).await.refused(403, "permission_error").await;
    site.ask(&site.rig.http).await.refused(401, "authentication_error").await;
    let (second, http) = site.key(Grant::default()).await;
    let response = site.ask(&http).await;
    assert!(logged(&response.id()).contains(&format!("key={}", second.id)));
    response.ok().await;

    for key in [first, second] {
        site.keys.revoke(&key).await.unwrap();
    }
    becomes(&http, 401).await;
    site.ask(&site.rig.http).await.refused(401, "authentication_error").await;
    let restarted = Site::start(site.stop().await, None, |server| server).await;
    restarted.ask(&restarted.rig.http).await.refused(401, "authentication_error").await;
}

#[tokio::test]
async fn a_key_is_held_to_its_models_under_any_name() {
    let site = Site::start(TempDir::new().unwrap(), None, |server| server.alias("tiny").api_key("k")).await;
    for (allowed, status) in [(MODEL, 200), ("team/*", 200), ("tiny", 200), ("team/", 403), ("claude-*", 403)]
    {
        let (_, http) =
            site.key(Grant { models: vec!["other".into(), allowed.into()], ..Grant::default() }).await;
        for name in [MODEL, "tiny", "claude-haiku-4-5"] {
            let body = ask(name, json!({}));
            assert_eq!(http.count(body.clone()).await.status, status, "{allowed} {name}");
            let response = site.rig.answering(http.post(&body), 0).await;
            assert_eq!(response.status, status, "{allowed} {name}");
            if status == 403 {
                let message = format!("This API key may not use {MODEL}. It may use: other, {allowed}");
                assert_eq!(response.refused(403, "permission_error").await, message);
            }
        }
    }
}

#[tokio::test]
async fn keys_share_a_workspace_only_by_name() {
    let site = Site::keyed().await;
    let mut seen = Vec::new();
    for workspace in [Some("team"), Some("team"), None, None] {
        let (_, http) = site.key(Grant { workspace: workspace.map(Into::into), ..Grant::default() }).await;
        tokio::spawn(async move { http.post(&ask(MODEL, json!({}))).await });
        seen.push(site.rig.work().await.job.workspace);
    }
    assert!(seen[0] == seen[1] && seen[1] != seen[2] && seen[2] != seen[3], "{seen:?}");
}

#[tokio::test]
async fn a_key_with_a_restriction_from_a_later_version_is_refused() {
    let site = Site::new().await;
    let (_, secret) = site.keys.create(Grant::default()).await.unwrap();
    let folder = site.stop().await;
    let db = rusqlite::Connection::open(folder.path().join("antiphon.db")).unwrap();
    db.execute("UPDATE keys SET json = json_set(json, '$.grant.expires', '2020')", []).unwrap();
    let site = Site::start(folder, None, |server| server).await;
    site.ask(&site.holding(&secret)).await.refused(401, "authentication_error").await;
}

#[cfg(unix)]
#[tokio::test]
async fn files_are_private_and_hold_no_secret() {
    use std::os::unix::fs::PermissionsExt;

    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("data");
    let keys = antiphon_server::Keys::open(Database::open(&folder).unwrap(), None).await.unwrap();
    let (key, secret) = keys.create(Grant::default()).await.unwrap();
    let mut stored = String::new();
    for path in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{path:?}");
        stored += &String::from_utf8_lossy(&fs::read(path).unwrap());
    }
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    assert!(stored.contains(&key.id) && !stored.contains(&secret[secret.len() - 20..]));
}

#[test]
fn a_database_from_a_newer_version_or_a_broken_one_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("antiphon.db");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 1000).unwrap();
    assert_matches!(Database::open(folder.path()).err(), Some(StoreError::TooNew));
    fs::write(path, [b'x'; 4096]).unwrap();
    assert_eq!(Database::open(folder.path()).err().unwrap().to_string(), "SQLite: file is not a database");
}
