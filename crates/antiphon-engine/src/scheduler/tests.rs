//! The scheduler and the store together, on the fake model.

use std::path::Path;

use antiphon_protocol::StopReason;

use super::fake::{self, FakeModel, FakeReader};
use super::rig::{self, Ask, run_dry, text};
use super::{Priority, Scheduler};
use crate::Token;
use crate::model::{Memory, Shape, common_prefix};
use crate::reader::Reader;

const MEMORIES: [Memory; 3] = [Memory::Full, Memory::Window, Memory::Recurrent];
const PLENTY: u64 = 1 << 30;

fn scheduler(memory: Memory, cells: usize, ram: u64, disk: Option<&Path>) -> Scheduler<FakeModel> {
    rig::scheduler(FakeModel::new(Shape { memory, cells, sequences: rig::SEQUENCES }), ram, disk)
}

/// The reply worked out a token at a time, with no scheduler, store or drafts.
fn uncached(ask: &Ask, window: usize) -> (Vec<Token>, StopReason) {
    let (mut sampler, mut reader, mut tokens) =
        (ask.sampler(), FakeReader::new(ask.grammar), ask.prompt.clone());
    let mut forced = Vec::new().into_iter();
    let reason = loop {
        if tokens.len() == ask.prompt.len() + ask.max_tokens {
            break StopReason::MaxTokens;
        } else if tokens.len() == window {
            break StopReason::ModelContextWindowExceeded;
        }
        if forced.len() == 0 {
            forced = reader.forced().into_iter();
        }
        let token = forced.next().unwrap_or_else(|| {
            let mut logits = fake::logits(tokens.iter().copied().fold(0, fake::next_state), &tokens);
            reader.restrict(&mut logits).unwrap();
            sampler.pick(&logits).unwrap()
        });
        tokens.push(token);
        if let Some(stop) = reader.accept(token, &mut Vec::new()).unwrap() {
            break stop.reason;
        }
    };
    (tokens.split_off(ask.prompt.len()), reason)
}

/// A new prompt, or one that goes on from an earlier exchange, whole or cut anywhere.
fn random_ask(rng: &mut fastrand::Rng, history: &[(&str, Vec<Token>)], window: usize) -> Ask {
    let mut prompt =
        rng.choice(history).filter(|_| rng.u8(..5) > 0).map_or_default(|(_, tokens)| tokens.clone());
    if rng.bool() {
        prompt.truncate(rng.usize(..=prompt.len()));
    }
    let longest = if rng.bool() { 20 } else { 400 };
    prompt.extend(text(rng.u64(..), rng.usize(usize::from(prompt.is_empty())..longest)));
    prompt.truncate(window);
    let mut ask = Ask::new(&prompt, [0, 1, 10, 60, 60, 700][rng.usize(..6)]);
    ask.marks = (0..rng.usize(..3)).map(|_| rng.usize(1..=prompt.len())).collect();
    Ask {
        workspace: ["red", "red", "blue"][rng.usize(..3)],
        priority: if rng.u8(..4) == 0 { Priority::Background } else { Priority::Interactive },
        temperature: [0.0, 1.0][rng.usize(..2)],
        grammar: rng.bool(),
        drafts: rng.u8(..4) > 0,
        ..ask
    }
}

fn damage_a_file(rng: &mut fastrand::Rng, folder: &Path) {
    let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    files.sort();
    let Some(path) = rng.choice(files) else { return };
    let mut bytes = std::fs::read(&path).unwrap();
    let at = rng.usize(..bytes.len().max(1));
    match bytes.get_mut(at).filter(|_| rng.bool()) {
        Some(byte) => *byte ^= 1,
        None => bytes.truncate(at),
    }
    std::fs::write(path, bytes).unwrap();
}

#[test]
fn whatever_happens_the_output_is_that_of_an_uncached_run() {
    let (mut finished, mut reused) = (0, 0);
    for seed in 0..30 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let folder = tempfile::tempdir().unwrap();
        let (memory, window) = (MEMORIES[seed as usize % 3], rng.usize(300..1200));
        let ram = [0, 20_000, PLENTY][rng.usize(..3)];
        let start = || scheduler(memory, window, ram, Some(folder.path()));
        let mut scheduler = start();
        let mut history: Vec<(&str, Vec<Token>)> = Vec::new();
        let mut live = Vec::new();
        for round in 0..400 {
            match rng.u8(..100) {
                0..10 => {
                    let ask = random_ask(&mut rng, &history, window);
                    let expected = uncached(&ask, window);
                    history.push((ask.workspace, [&ask.prompt[..], &expected.0].concat()));
                    live.push((history.len() - 1, ask.clone(), expected, ask.submit(&mut scheduler)));
                }
                10..12 if !live.is_empty() => drop(live.swap_remove(rng.usize(..live.len()))),
                12..20 => scheduler.store.save_some(),
                20 => {
                    live.clear();
                    scheduler.close();
                    damage_a_file(&mut rng, folder.path());
                    scheduler = start();
                }
                _ => scheduler.step(),
            }
            if round % 100 == 99 {
                run_dry(&mut scheduler);
            }
            live.retain_mut(|(own, ask, (tokens, reason), answer)| {
                assert!(tokens.starts_with(&answer.read().tokens), "seed {seed}");
                let Some(stop) = &answer.stop else { return true };
                assert_eq!((&answer.tokens, stop), (&*tokens, &*reason), "seed {seed}");
                let others = history
                    .iter()
                    .enumerate()
                    .filter(|(at, (workspace, _))| at != own && *workspace == ask.workspace);
                let known = others.map(|(_, (_, tokens))| common_prefix(tokens, &ask.prompt)).max();
                assert!(answer.reused.unwrap() <= known.unwrap_or(0), "seed {seed}: reuse across workspaces");
                (finished, reused) = (finished + 1, reused + answer.reused.unwrap());
                false
            });
            let store = &scheduler.store;
            assert_eq!(store.model().cells_in_use() + store.free_cells(), window, "seed {seed}");
            assert!(store.ram_bytes() <= ram, "seed {seed}");
        }
        assert!(live.is_empty(), "seed {seed}: a request never finished");
        assert!(scheduler.store.make_room(window), "seed {seed}: cells leaked");
        assert_eq!(scheduler.store.model().cells_in_use(), 0);
    }
    assert!(finished > 500 && reused > 20_000, "the run was too tame: {finished} replies, {reused} reused");
}

#[test]
fn each_turn_of_a_loop_computes_only_its_new_tokens_despite_side_requests() {
    for (memory, rewrites_replies) in
        MEMORIES.into_iter().flat_map(|memory| [(memory, false), (memory, true)])
    {
        // With no RAM level, the conversation has to stay in the pool.
        let mut scheduler = scheduler(memory, 2048, 0, None);
        let mut prompt = text(0, 500);
        let mut known = 0;
        for turn in 1..=10 {
            let answer = Ask::new(&prompt, 20).run(&mut scheduler);
            assert!(
                answer.reused.unwrap() >= known,
                "{memory:?}, turn {turn}: {:?} of {known}",
                answer.reused
            );
            if rewrites_replies {
                // As when a template leaves earlier thinking out.
                prompt.truncate(prompt.len() - 3);
                known = prompt.len();
            } else {
                prompt.extend(answer.tokens);
                known = prompt.len() - 1;
            }
            prompt.extend(text(turn, 80));
            for side in 0..12 {
                Ask::new(&text(100 * turn + side, 40), 10).run(&mut scheduler);
            }
        }
    }
}

#[test]
fn a_conversation_that_a_large_request_displaces_comes_back_from_ram() {
    for memory in MEMORIES {
        let mut scheduler = scheduler(memory, 1024, PLENTY, None);
        let conversation = Ask::new(&text(1, 900), 5);
        conversation.run(&mut scheduler);
        Ask::new(&text(2, 1000), 5).run(&mut scheduler);
        assert!(conversation.run(&mut scheduler).reused >= Some(897), "{memory:?}");
    }
}

#[test]
fn requests_that_arrive_together_compute_their_common_start_once() {
    for memory in MEMORIES {
        let mut scheduler = scheduler(memory, 8192, 0, None);
        let ask = |seed| Ask::new(&[text(0, 1000), vec![seed as Token], text(seed, 9)].concat(), 1);
        let _answers: Vec<_> = (1..=6).map(|seed| ask(seed).submit(&mut scheduler)).collect();
        run_dry(&mut scheduler);
        assert_eq!(scheduler.store.model().computed, 1000 + 6 * 10, "{memory:?}");
    }
}

#[test]
fn a_short_request_is_not_stuck_behind_a_long_one() {
    let mut scheduler = scheduler(Memory::Full, 8192, 0, None);
    let mut long = Ask::new(&text(1, 6000), 1).submit(&mut scheduler);
    scheduler.step();
    let mut short = Ask::new(&text(2, 20), 4).submit(&mut scheduler);
    (0..4).for_each(|_| scheduler.step());
    assert_eq!((short.read().tokens.len(), long.read().tokens.len()), (4, 0));
}

#[test]
fn requests_that_do_not_fit_wait_their_turn_and_small_ones_go_ahead() {
    let mut scheduler = scheduler(Memory::Full, 2048, 0, None);
    let mut answers = [1500, 1400, 100].map(|len| Ask::new(&text(len as u64, len), 4).submit(&mut scheduler));
    scheduler.step();
    assert_eq!(answers.each_mut().map(|answer| answer.read().reused), [Some(0), None, Some(0)]);
    run_dry(&mut scheduler);
    assert_eq!(answers.each_mut().map(|answer| answer.read().tokens.len()), [4; 3]);
}

#[test]
fn replies_that_outgrow_the_pool_take_turns_and_stop_at_the_window() {
    let mut scheduler = scheduler(Memory::Full, 1024, PLENTY, None);
    let mut answers = [1, 2].map(|seed| Ask::new(&text(seed, 24), 128_000).submit(&mut scheduler));
    run_dry(&mut scheduler);
    for answer in &mut answers {
        answer.read();
        assert_eq!(
            (answer.tokens.len(), &answer.stop),
            (1000, &Some(StopReason::ModelContextWindowExceeded))
        );
    }
    assert!(scheduler.store.model().computed <= 2 * 1024 + 16, "the paused reply was computed again");
}

#[test]
fn a_disconnect_stops_the_work_and_keeps_what_was_done() {
    for memory in MEMORIES {
        let mut scheduler = scheduler(memory, 8192, 0, None);
        let ask = Ask::new(&text(1, 3000), 100);
        let answer = ask.submit(&mut scheduler);
        (0..3).for_each(|_| scheduler.step());
        drop(answer);
        scheduler.step();
        assert!(scheduler.is_idle());
        assert_eq!(scheduler.store.model().computed, 768);
        assert_eq!(ask.run(&mut scheduler).reused, Some(768));
    }
}

#[test]
fn only_marked_prefixes_survive_a_restart_and_only_for_their_workspace() {
    for memory in MEMORIES {
        let folder = tempfile::tempdir().unwrap();
        let (marked, unmarked) = (Ask::new(&text(1, 900), 0).marked(), Ask::new(&text(2, 900), 1));
        // The pool holds only one of them, so the marked one is written from RAM.
        let mut before = scheduler(memory, 1024, PLENTY, Some(folder.path()));
        marked.run(&mut before);
        unmarked.run(&mut before);
        before.close();

        let mut after = scheduler(memory, 1024, 0, Some(folder.path()));
        assert_eq!(Ask { workspace: "other", ..marked.clone() }.run(&mut after).reused, Some(0));
        assert_eq!(unmarked.run(&mut after).reused, Some(0));
        assert_eq!(marked.run(&mut after).reused, Some(897), "{memory:?}");
    }
}

#[test]
fn a_growing_conversation_writes_each_token_to_disk_once() {
    let folder = tempfile::tempdir().unwrap();
    let mut scheduler = scheduler(Memory::Full, 2048, 0, Some(folder.path()));
    for turns in 1..=10 {
        Ask::new(&text(1, 200 * turns), 1).marked().run(&mut scheduler);
        scheduler.store.save_all();
    }
    let written: u64 =
        folder.path().read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    let (states, headers) = (24 * 2000, 4 * 200 * 55 + 10 * 128);
    assert!((states..states + headers).contains(&written), "{written} bytes");
}

#[test]
fn forced_tokens_take_no_pass_of_their_own() {
    let mut scheduler = scheduler(Memory::Full, 1024, 0, None);
    let answer = Ask { grammar: true, ..Ask::new(&text(1, 20), 4) }.run(&mut scheduler);
    assert_eq!(answer.tokens[..3], fake::FORCED);
    assert_eq!((answer.tokens.len(), scheduler.store.model().passes), (4, 1));
}

#[test]
fn drafts_save_passes_on_a_reply_that_copies() {
    let mut scheduler = scheduler(Memory::Full, 1024, 0, None);
    let ask = Ask { drafts: true, ..Ask::new(&text(1, 60).repeat(2), 300) };
    assert_eq!(ask.run(&mut scheduler).tokens, uncached(&ask, 1024).0);
    assert!(scheduler.store.model().passes < 200, "{} passes", scheduler.store.model().passes);
}

#[test]
fn a_short_request_is_not_stuck_behind_a_long_one_whose_start_it_shares() {
    let mut scheduler = scheduler(Memory::Full, 16_384, 0, None);
    let _long =
        [(1, 5000), (2, 8000)].map(|(seed, len)| Ask::new(&text(seed, len), 1).submit(&mut scheduler));
    let mut short = Ask::new(&[text(2, 40), text(3, 60)].concat(), 1).submit(&mut scheduler);
    (0..3).for_each(|_| scheduler.step());
    assert_eq!(short.read().tokens.len(), 1);
}

#[test]
fn only_the_latest_checkpoints_of_a_displaced_conversation_are_saved() {
    let mut scheduler = scheduler(Memory::Recurrent, 2048, PLENTY, None);
    let turns: Vec<_> = (1..=4).map(|turn| Ask::new(&text(1, 400 * turn), 5)).collect();
    turns.iter().for_each(|turn| drop(turn.run(&mut scheduler)));
    assert!(scheduler.store.make_room(2048));
    assert_eq!(scheduler.store.model().saves, 4 + 2, "the end of each reply, and two of four checkpoints");
    assert_eq!(turns[3].run(&mut scheduler).reused, Some(1597));
}

#[test]
fn a_workspace_that_floods_the_engine_makes_way_for_another() {
    let mut scheduler = scheduler(Memory::Full, 8192, 0, None);
    let ask = |workspace, seed| Ask { workspace, ..Ask::new(&text(seed, 20), 200) };
    let mut flood: Vec<_> = (0..20).map(|seed| ask("red", seed).submit(&mut scheduler)).collect();
    scheduler.step();
    let mut others: Vec<_> = (20..24).map(|seed| ask("blue", seed).submit(&mut scheduler)).collect();
    (0..10).for_each(|_| scheduler.step());
    let started = others.iter_mut().map(|answer| answer.read().reused).filter(Option::is_some).count();
    assert_eq!(started, rig::PARALLEL / 2);
    run_dry(&mut scheduler);
    assert!(flood.iter_mut().chain(&mut others).all(|answer| answer.read().tokens.len() == 200));
    assert!(scheduler.store.model().computed <= 24 * 220, "a paused reply was computed again");
}

#[test]
fn background_work_yields_its_place_its_cells_and_nearly_all_passes() {
    let background = |seed, len| Ask { priority: Priority::Background, ..Ask::new(&text(seed, len), 300) };
    for lens in [&[20; rig::PARALLEL][..], &[1700]] {
        let mut scheduler = scheduler(Memory::Full, 2048, PLENTY, None);
        let mut batch: Vec<_> =
            (1..).zip(lens).map(|(seed, &len)| background(seed, len).submit(&mut scheduler)).collect();
        scheduler.step();
        let before = scheduler.store.model().computed;
        let mut answer = Ask::new(&text(0, 200), 64).submit(&mut scheduler);
        (0..64).for_each(|_| scheduler.step());
        assert_eq!(answer.read().tokens.len(), 64);
        assert!(scheduler.store.model().computed - before <= 264 + 2 * rig::PARALLEL);
        run_dry(&mut scheduler);
        assert!(batch.iter_mut().all(|answer| answer.read().tokens.len() == 300));
    }
}
