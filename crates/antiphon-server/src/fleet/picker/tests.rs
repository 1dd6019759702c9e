use std::collections::HashMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const SYSTEM_BYTES: u64 = 6000;
const TURN_BYTES: u64 = 500;

fn fleet(size: usize) -> (Picker, Vec<usize>) {
    (Picker { replicas: (0..size).map(|_| Replica::default()).collect() }, (0..size).collect())
}

/// The prompt of a conversation after so many turns.
fn prompt(system: u64, conversation: u64, turns: u64) -> Vec<Prefix> {
    let prefix = |turn| Prefix {
        hash: hash((system, (turn > 0).then_some((conversation, turn)))),
        bytes: SYSTEM_BYTES + turn * TURN_BYTES,
    };
    (0..=turns).map(prefix).collect()
}

/// Places a request that ends before the next begins.
fn serve(picker: &mut Picker, candidates: &[usize], prompt: &[Prefix]) -> usize {
    let placement = picker.place(candidates, prompt).unwrap();
    picker.release(&placement);
    placement.replica
}

fn loads(picker: &Picker) -> Vec<u64> {
    let mut loads: Vec<_> = picker.replicas.iter().map(|replica| replica.load).collect();
    loads.sort_unstable();
    loads
}

#[test]
fn agents_that_take_turns_pay_for_their_system_prompt_once() {
    let (mut picker, all) = fleet(2);
    let requests = (1..4).flat_map(|turn| (0..5).map(move |agent| prompt(0, agent, turn)));
    let used: HashSet<_> = requests.map(|prompt| serve(&mut picker, &all, &prompt)).collect();
    assert_eq!(used.len(), 1);
}

#[test]
fn a_shared_prompt_spills_over_once_the_wait_costs_more_than_computing_it() {
    let (mut picker, all) = fleet(2);
    let after_each: Vec<_> = (0..6)
        .map(|agent| {
            picker.place(&all, &prompt(0, agent, 1));
            loads(&picker)
        })
        .collect();
    assert_eq!(after_each, [[0, 1], [0, 2], [0, 3], [1, 3], [2, 3], [3, 3]]);
}

#[test]
fn unrelated_prompts_spread_out_and_land_alike_on_another_server() {
    let homes = || {
        let (mut picker, all) = fleet(4);
        (0..400).map(|system| serve(&mut picker, &all, &prompt(system, 0, 1))).collect::<Vec<_>>()
    };
    let first = homes();
    assert!((0..4).all(|replica| first.iter().filter(|home| **home == replica).count() > 70));
    assert_eq!(homes(), first);
}

#[test]
fn a_conversation_stays_where_it_failed_over_to() {
    for conversation in 0..20 {
        let (mut picker, all) = fleet(2);
        let home = serve(&mut picker, &all, &prompt(0, conversation, 1));
        let refused = picker.place(&all, &prompt(0, conversation, 2)).unwrap();
        picker.retract(&refused);
        picker.release(&refused);
        let refuge = serve(&mut picker, &[1 - home], &prompt(0, conversation, 2));
        assert_eq!(serve(&mut picker, &all, &prompt(0, conversation, 3)), refuge);
    }
}

#[test]
fn memory_is_bounded_and_keeps_what_is_in_use() {
    let (mut picker, all) = fleet(1);
    for system in 1..1500 {
        serve(&mut picker, &all, &prompt(system, 0, 99));
        if system % 500 == 1 {
            serve(&mut picker, &all, &prompt(0, 0, 1));
        }
    }
    let replica = &picker.replicas[0];
    assert!(replica.recent.len() + replica.older.len() <= 2 * (MEMORY + 100));
    assert_eq!([0, 1].map(|system| replica.held(&prompt(system, 0, 1))), [SYSTEM_BYTES + TURN_BYTES, 0]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    /// Conversations grow, requests end in any order, and replicas come and go.
    #[test]
    fn load_is_bounded_and_a_conversation_leaves_home_only_for_an_idler_replica(
        size in 1..6_usize,
        steps in prop::collection::vec((0..12_u64, 1..30_u64, any::<u8>(), any::<Option<usize>>()), 1..200),
    ) {
        let (mut picker, all) = fleet(size);
        let (mut running, mut conversations) = (Vec::new(), HashMap::new());
        for (conversation, growth, down, ending) in steps {
            let up: Vec<_> = all.iter().copied().filter(|index| down % 16 != *index as u8).collect();
            let before: Vec<_> = picker.replicas.iter().map(|replica| replica.load).collect();
            let (turns, home): &mut (u64, Option<usize>) = conversations.entry(conversation).or_default();
            let Some(placement) = picker.place(&up, &prompt(conversation % 3, conversation, *turns + growth)) else {
                prop_assert!(up.is_empty());
                continue;
            };
            let (chosen, least) = (placement.replica, up.iter().map(|index| before[*index]).min().unwrap());
            prop_assert!(up.contains(&chosen));
            prop_assert!(before[chosen] <= least + least / 4 + MAX_LEAD);
            if let Some(home) = home.filter(|home| up.contains(home) && *home != chosen) {
                prop_assert!(before[home] > least + least / 4);
            }
            (*turns, *home) = (*turns + growth, Some(chosen));
            running.push(placement);
            if let Some(ending) = ending {
                picker.release(&running.swap_remove(ending % running.len()));
            }
        }
        running.iter().for_each(|placement| picker.release(placement));
        prop_assert_eq!(loads(&picker), vec![0; size]);
    }
}
