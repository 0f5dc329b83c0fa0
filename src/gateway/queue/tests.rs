use std::pin::Pin;

use axum::response::IntoResponse;
use futures_util::FutureExt;
use serde_json::json;

use super::*;
use crate::link::Link;
use crate::types::{ReplicaId, Serving};

const MODEL: ModelId = ModelId(0);

type QueuedRequest = Pin<Box<dyn Future<Output = Result<Slot, ApiError>>>>;

async fn queue_of(replicas: u32, slots: u32) -> Arc<Queue> {
    let link = Link::to_nobody().await;
    let replica = |id| {
        Arc::new(Replica {
            key: ReplicaKey {
                job: JobId(0),
                replica: ReplicaId(id),
            },
            model: MODEL,
            link: link.clone(),
            serving: Serving {
                parallel: Some(slots),
                ..Serving::default()
            },
            engine: None,
            gpu: None,
        })
    };
    let queue = Arc::<Queue>::default();
    queue.set(Routes {
        replicas: (0..replicas).map(replica).collect(),
        expected: [MODEL].into(),
        ..Routes::default()
    });
    queue.set_sharing(true);
    queue
}

fn ask(queue: &Arc<Queue>, person: &Arc<User>, class: Class) -> QueuedRequest {
    let queue = queue.clone();
    let want = Want {
        sequence: Default::default(),
        model: MODEL,
        person: person.clone(),
        prefixes: Prefixes::default(),
        class,
        suspicion: 0,
    };
    Box::pin(tokio::task::unconstrained(async move {
        queue.acquire(&want, Duration::from_secs(600)).await
    }))
}

/// The slots that these requests have got by now. The others stay.
fn served(requests: &mut Vec<QueuedRequest>) -> Vec<Slot> {
    let mut slots = Vec::new();
    requests.retain_mut(|request| {
        let slot = request.now_or_never().map(Result::unwrap);
        let waits = slot.is_none();
        slots.extend(slot);
        waits
    });
    slots
}

fn ask_many(queue: &Arc<Queue>, person: &Arc<User>, count: usize) -> Vec<QueuedRequest> {
    (0..count)
        .map(|_| ask(queue, person, Class::Client))
        .collect()
}

#[tokio::test]
async fn past_the_bound_a_client_is_told_to_retry_until_someone_leaves_and_others_still_get_in() {
    let queue = queue_of(0, 1).await;
    let flooder = User::for_test(1, None);
    let mut waiting = ask_many(&queue, &flooder, MAX_QUEUE_LENGTH);
    assert!(served(&mut waiting).is_empty());
    let refusal = ask(&queue, &flooder, Class::Client)
        .await
        .err()
        .unwrap()
        .into_response();
    assert_eq!(refusal.status(), StatusCode::TOO_MANY_REQUESTS);
    assert!(refusal.headers().contains_key("retry-after"));
    assert!(
        ask(&queue, &User::for_test(2, None), Class::Client)
            .now_or_never()
            .is_none()
    );
    waiting.pop();
    assert!(
        ask(&queue, &flooder, Class::Client)
            .now_or_never()
            .is_none()
    );
}

#[tokio::test]
async fn behind_a_thousand_requests_anothers_gets_the_first_free_slot() {
    for (slots, class) in [(1, Class::Client), (1, Class::Batch), (16, Class::Client)] {
        let queue = queue_of(1, slots).await;
        let mut flood = ask_many(&queue, &User::for_test(1, None), 1000);
        let mut held = served(&mut flood);
        assert_eq!(held.len(), slots as usize);
        let other = User::for_test(2, None);
        for _ in 0..3 {
            let mut single = vec![ask(&queue, &other, class)];
            assert!(served(&mut single).is_empty());
            held.pop();
            assert_eq!(served(&mut single).len(), 1);
            held.extend(served(&mut flood));
            assert_eq!(held.len(), slots as usize);
        }
    }
}

#[tokio::test]
async fn two_floods_come_to_share_the_slots_evenly() {
    let queue = queue_of(2, 4).await;
    let mut first = ask_many(&queue, &User::for_test(1, None), 100);
    let held = served(&mut first);
    let mut second = ask_many(&queue, &User::for_test(2, None), 100);
    assert!(served(&mut second).is_empty());
    drop(held);
    let shares = [served(&mut first), served(&mut second)];
    assert_eq!(shares.map(|slots| slots.len()), [4, 4]);
}

#[tokio::test]
async fn a_key_with_a_limit_leaves_slots_free_and_calls_for_no_more_replicas() {
    let queue = queue_of(1, 8).await;
    let mut requests = ask_many(&queue, &User::for_test(1, Some(2)), 10);
    let mut held = served(&mut requests);
    assert_eq!(held.len(), 2);
    assert!(queue.traffic().waiting.is_empty());
    assert_eq!(
        served(&mut ask_many(&queue, &User::for_test(2, None), 6)).len(),
        6
    );
    held.pop();
    assert_eq!(served(&mut requests).len(), 1);
}

#[tokio::test]
async fn a_persons_batch_lets_their_other_requests_go_first() {
    let queue = queue_of(1, 1).await;
    let person = User::for_test(1, None);
    let mut batch: Vec<_> = (0..3).map(|_| ask(&queue, &person, Class::Batch)).collect();
    let held = served(&mut batch);
    let mut single = ask_many(&queue, &person, 1);
    assert!(served(&mut single).is_empty());
    drop(held);
    assert_eq!(served(&mut single).len(), 1);
}

#[tokio::test]
async fn many_replicas_are_all_filled_and_the_bound_grows_with_their_slots() {
    let queue = queue_of(64, 256).await;
    let slots = 64 * 256;
    let mut requests = ask_many(
        &queue,
        &User::for_test(1, None),
        slots * (1 + WAITING_FOR_EACH_SLOT),
    );
    let held = served(&mut requests);
    assert_eq!(
        (held.len(), requests.len()),
        (slots, slots * WAITING_FOR_EACH_SLOT)
    );
    drop(requests);
}

#[tokio::test]
async fn conversations_that_share_a_system_prompt_spread_out_and_each_stays_where_it_began() {
    let queue = queue_of(4, 4).await;
    let replica_for = async |conversation: usize, turns: usize| {
        let mut messages = vec![json!({ "role": "system", "content": "Be brief. ".repeat(60) })];
        for turn in 0..turns {
            messages.push(
                json!({ "role": "user", "content": format!("{conversation} {turn} ").repeat(150) }),
            );
        }
        let prefixes = Prefixes::of(MODEL, b"", json!(messages).to_string().as_bytes());
        let want = Want {
            sequence: Default::default(),
            model: MODEL,
            person: User::for_test(1, None),
            prefixes,
            class: Class::Client,
            suspicion: 0,
        };
        queue
            .acquire(&want, Duration::ZERO)
            .await
            .unwrap()
            .replica
            .key
    };
    let mut homes = Vec::new();
    for conversation in 0..16 {
        homes.push(replica_for(conversation, 1).await);
    }
    for home in &homes {
        assert!(
            (3..=5).contains(&homes.iter().filter(|other| *other == home).count()),
            "{homes:?}"
        );
    }
    for (conversation, turns) in (2..30).flat_map(|turns| [(0, turns), (9, turns / 2 + 1)]) {
        assert_eq!(replica_for(conversation, turns).await, homes[conversation]);
    }
}
