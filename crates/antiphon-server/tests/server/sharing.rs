//! Servers that share keys and limits through a real Redis, and what they do without it.
#![cfg(unix)]

use std::assert_matches;
use std::process::Command;

use antiphon_server::{Grant, StoreError};
use tempfile::TempDir;

use crate::accounts::{Site, becomes, eventually, limited};
use crate::redis::Redis;

async fn site(redis: &Redis) -> Site {
    Site::start(TempDir::new().unwrap(), Some(&redis.url), |server| server.api_key("operator")).await
}

async fn statuses(sites: &[&Site], secret: &str) -> Vec<u16> {
    let mut statuses = Vec::new();
    for site in sites {
        statuses.push(site.ask(&site.holding(secret)).await.status);
    }
    statuses
}

async fn is_cut_off(site: &Site) -> bool {
    site.holding("operator").get("/metrics").await.text().await.contains("\nantiphon_redis_down 1\n")
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn servers_on_one_redis_share_keys_and_limits() {
    let redis = Redis::start();
    let (a, b) = (site(&redis).await, site(&redis).await);
    let (key, requests) = a.keys.create(limited(3, 0, 0)).await.unwrap();
    assert_eq!(statuses(&[&b, &a, &b, &a, &b], &requests).await, [200, 200, 200, 429, 429]);
    let (_, output) = b.keys.create(limited(0, 0, 1)).await.unwrap();
    assert_eq!(statuses(&[&a, &a, &b], &output).await, [200, 429, 429]);
    b.keys.revoke(&key).await.unwrap();
    becomes(&a.holding(&requests), 401).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn while_redis_is_down_each_server_goes_on_from_what_it_knew() {
    let mut redis = Redis::start();
    let (a, b) = (site(&redis).await, site(&redis).await);
    let (_, secret) = a.keys.create(limited(3, 0, 0)).await.unwrap();
    assert_eq!(statuses(&[&a, &b], &secret).await, [200, 200]);
    redis.kill();
    assert_eq!(statuses(&[&a, &a, &a, &b, &b], &secret).await, [200, 200, 429, 200, 429]);
    assert_eq!(statuses(&[&a], "wrong").await, [401]);
    assert!(is_cut_off(&a).await);
    assert_matches!(a.keys.create(Grant::default()).await, Err(StoreError::Redis(_)));

    let restarted = Site::start(b.stop().await, Some(&redis.url), |server| server).await;
    assert_eq!(statuses(&[&restarted], &secret).await, [200]);
    let newcomer = Site::start(TempDir::new().unwrap(), Some(&redis.url), |server| server).await;
    assert_eq!(statuses(&[&newcomer], &secret).await, [401]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redis_that_comes_back_empty_is_refilled_and_no_revoked_key_returns() {
    let mut redis = Redis::start();
    let (a, b) = (site(&redis).await, site(&redis).await);
    let (_, kept) = a.keys.create(limited(2, 0, 0)).await.unwrap();
    let (key, revoked) = a.keys.create(Grant::default()).await.unwrap();
    assert_eq!(statuses(&[&b], &revoked).await, [200]);
    redis.kill();
    assert_matches!(a.keys.revoke(&key).await, Err(StoreError::Redis(_)));
    becomes(&a.holding(&revoked), 401).await;
    assert_eq!(statuses(&[&b], &revoked).await, [200]);

    redis.restart_empty();
    let newcomer = site(&redis).await;
    becomes(&newcomer.holding(&kept), 200).await;
    for site in [&b, &newcomer, &a] {
        becomes(&site.holding(&revoked), 401).await;
        eventually(async || !is_cut_off(site).await).await;
    }
    assert_eq!(statuses(&[&a, &b, &newcomer], &kept).await, [200, 200, 429]);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_redis_that_hangs_is_left_alone_until_it_answers() {
    let redis = Redis::start();
    let site = site(&redis).await;
    let (_, secret) = site.keys.create(limited(3, 0, 0)).await.unwrap();
    assert_eq!(statuses(&[&site], &secret).await, [200]);
    let signal = |name| {
        let kill = format!("kill -{name} {}", redis.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    };
    signal("STOP");
    assert_eq!(statuses(&[&site, &site, &site], &secret).await, [200, 200, 429]);
    assert!(is_cut_off(&site).await);
    signal("CONT");
    eventually(async || !is_cut_off(&site).await).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_folder_carries_no_keys_into_another_redis() {
    let (staging, production) = (Redis::start(), Redis::start());
    let alone = Site::new().await;
    let (_, own) = alone.keys.create(Grant::default()).await.unwrap();
    let staged = Site::start(alone.stop().await, Some(&staging.url), |server| server).await;
    let (_, staged_key) = staged.keys.create(Grant::default()).await.unwrap();
    let moved = Site::start(staged.stop().await, Some(&production.url), |server| server).await;
    let other = site(&production).await;
    assert_eq!(statuses(&[&moved, &other], &own).await, [200, 401]);
    assert_eq!(statuses(&[&moved, &other], &staged_key).await, [401, 401]);
}
