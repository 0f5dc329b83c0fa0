//! The order in which a batch's requests are asked, so that what several prompts start with is read once.
//!
//! The prompts form a tree of their common starts. A *group* is a small branch of it, such as the questions about one
//! document, and is asked from one cache. A start that much of the batch has, such as a system prompt, makes no group:
//! every slot soon has it. The planner does no I/O of its own, and holds only a group's prompts at a time.

use std::cmp::Reverse;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;

use crate::error::Result;

/// In bytes. A shorter start is not worth asking its prompts together.
pub(super) const WORTH_SHARING: usize = 256;
const MAX_GROUP: usize = 64;
/// A start that more prompts than this have, or an eighth of all, is left for every slot to read once.
const WIDESPREAD: usize = 2048;
/// Each level of the tree reads its prompts twice, so a very deep one is not followed to its ends.
const MAX_DEPTH: u32 = 16;

/// A request's position in the planner's input.
pub(super) type RequestIndex = u32;

pub(super) trait Prompts {
    /// The bytes in the order in which the model reads them. They are empty if no cache could serve the request.
    fn prompt(&mut self, request: RequestIndex) -> Result<Vec<u8>>;

    /// How much work the request is, in any unit.
    fn weight(&self, request: RequestIndex) -> u32;
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    order: Vec<RequestIndex>,
    groups: Vec<PlannedGroup>,
}

#[derive(Debug)]
struct PlannedGroup {
    /// Of `order`.
    members: Range<u32>,
    shared_bytes: u32,
}

impl Plan {
    /// Each request by itself, which is all there is to do if none has a prompt that is [`WORTH_SHARING`].
    pub fn ungrouped(requests: Vec<RequestIndex>, prompts: &impl Prompts) -> Self {
        let mut plan = Self::default();
        plan.add_singly(&requests);
        plan.put_long_first(prompts);
        plan
    }

    pub fn of(mut requests: Vec<RequestIndex>, prompts: &mut impl Prompts) -> Result<Self> {
        let mut planner = Planner {
            total: requests.len(),
            prompts,
            plan: Self::default(),
        };
        planner.arrange(&mut requests, 0, 0)?;
        let mut plan = planner.plan;
        plan.put_long_first(prompts);
        Ok(plan)
    }

    /// Each group's requests, and the length of the start that they share.
    pub fn groups(&self) -> impl Iterator<Item = (&[RequestIndex], usize)> {
        self.groups
            .iter()
            .map(|group| (members_of(&self.order, group), group.shared_bytes as usize))
    }

    fn add_group(&mut self, members: &[RequestIndex], shared_bytes: usize) {
        let start = self.order.len() as u32;
        self.order.extend(members);
        self.groups.push(PlannedGroup {
            members: start..self.order.len() as u32,
            shared_bytes: shared_bytes as u32,
        });
    }

    fn add_singly(&mut self, requests: &[RequestIndex]) {
        for request in requests {
            self.add_group(&[*request], 0);
        }
    }

    /// A long request that came last would keep the GPUs for itself. The others stay in their order.
    fn put_long_first(&mut self, prompts: &impl Prompts) {
        let total: u64 = self
            .order
            .iter()
            .map(|request| u64::from(prompts.weight(*request)))
            .sum();
        let long = total / self.order.len().max(1) as u64 * 2;
        self.groups.sort_by_key(|group| {
            let heaviest = members_of(&self.order, group)
                .iter()
                .map(|request| prompts.weight(*request))
                .max();
            Reverse(heaviest.filter(|weight| u64::from(*weight) > long))
        });
    }
}

fn members_of<'a>(order: &'a [RequestIndex], group: &PlannedGroup) -> &'a [RequestIndex] {
    &order[group.members.start as usize..group.members.end as usize]
}

pub(super) fn common_length(one: &[u8], other: &[u8]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}

struct Planner<'a, P> {
    prompts: &'a mut P,
    total: usize,
    plan: Plan,
}

impl<P: Prompts> Planner<'_, P> {
    /// Plans a branch of the tree. Every slot is taken to have the first `cached` bytes of its prompts.
    fn arrange(&mut self, branch: &mut [RequestIndex], cached: usize, depth: u32) -> Result<()> {
        if branch.len() <= 1 || depth == MAX_DEPTH {
            self.plan.add_singly(branch);
            return Ok(());
        }
        let shared = self.shared_length(branch)?;
        let is_worth_it = shared >= cached + WORTH_SHARING;
        if is_worth_it && branch.len() <= MAX_GROUP {
            return self.add_sorted(branch, shared);
        }

        let twigs = self.fork(branch, shared)?;
        let is_widespread = branch.len() > WIDESPREAD || branch.len() * 8 >= self.total;
        if is_worth_it && !is_widespread {
            return self.add_in_parts(branch, &twigs, shared);
        }
        if twigs.len() == 1 {
            self.plan.add_singly(branch);
            return Ok(());
        }
        for twig in twigs {
            self.arrange(
                &mut branch[twig.start as usize..twig.end as usize],
                shared,
                depth + 1,
            )?;
        }
        Ok(())
    }

    fn shared_length(&mut self, branch: &[RequestIndex]) -> Result<usize> {
        let mut shared = self.prompts.prompt(branch[0])?;
        for request in &branch[1..] {
            shared.truncate(common_length(&shared, &self.prompts.prompt(*request)?));
        }
        Ok(shared.len())
    }

    /// Puts those side by side that go on alike after `shared`. Returns these twigs, in the order of their first requests.
    fn fork(&mut self, branch: &mut [RequestIndex], shared: usize) -> Result<Vec<Range<u32>>> {
        let mut keyed = Vec::with_capacity(branch.len());
        for request in &*branch {
            let prompt = self.prompts.prompt(*request)?;
            let next = &prompt[shared..prompt.len().min(shared + WORTH_SHARING)];
            keyed.push((
                BuildHasherDefault::<DefaultHasher>::default().hash_one(next),
                *request,
            ));
        }
        keyed.sort_unstable();
        for (place, (_, request)) in branch.iter_mut().zip(&keyed) {
            *place = *request;
        }
        let mut twigs = Vec::new();
        let mut start = 0;
        for alike in keyed.chunk_by(|one, other| one.0 == other.0) {
            twigs.push(start..start + alike.len() as u32);
            start += alike.len() as u32;
        }
        twigs.sort_unstable_by_key(|twig| branch[twig.start as usize]);
        Ok(twigs)
    }

    /// In this order, each prompt has as much as it can in common with the one before it.
    fn add_sorted(&mut self, members: &[RequestIndex], shared: usize) -> Result<()> {
        let mut sorted = Vec::new();
        for request in members {
            sorted.push((self.prompts.prompt(*request)?.split_off(shared), *request));
        }
        sorted.sort_unstable();
        self.plan.add_group(
            &Vec::from_iter(sorted.into_iter().map(|(_, request)| request)),
            shared,
        );
        Ok(())
    }

    /// For a branch that is too large for one group. A twig is kept whole if it can be.
    fn add_in_parts(
        &mut self,
        branch: &[RequestIndex],
        twigs: &[Range<u32>],
        shared: usize,
    ) -> Result<()> {
        let mut members = Vec::new();
        for twig in twigs {
            for part in branch[twig.start as usize..twig.end as usize].chunks(MAX_GROUP) {
                if members.len() + part.len() > MAX_GROUP {
                    self.add_sorted(&std::mem::take(&mut members), shared)?;
                }
                members.extend(part);
            }
        }
        self.add_sorted(&members, shared)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    impl Prompts for Vec<String> {
        fn prompt(&mut self, request: RequestIndex) -> Result<Vec<u8>> {
            Ok(self[request as usize].clone().into_bytes())
        }

        fn weight(&self, request: RequestIndex) -> u32 {
            self[request as usize].len() as u32
        }
    }

    fn groups_of(mut prompts: Vec<String>) -> Vec<Vec<RequestIndex>> {
        let plan = Plan::of(Vec::from_iter(0..prompts.len() as u32), &mut prompts).unwrap();
        plan.groups().map(|(members, _)| members.to_vec()).collect()
    }

    fn document(number: usize) -> String {
        format!("{number:04} ").repeat(100)
    }

    #[test]
    fn the_questions_about_a_document_form_a_group_also_under_a_long_system_prompt() {
        for system in [String::new(), "Be exact. ".repeat(300)] {
            let ask =
                |question| (0..50).map(move |number| format!("{}{question}?", document(number)));
            let prompts = ["a", "bb", "ccc"]
                .into_iter()
                .flat_map(ask)
                .map(|prompt| system.clone() + &prompt);
            let expected =
                Vec::from_iter((0..50).map(|number| vec![number, 50 + number, 100 + number]));
            assert_eq!(groups_of(prompts.collect()), expected);
        }
    }

    #[test]
    fn rows_that_share_only_their_instructions_stay_apart_and_in_order_but_for_a_long_one() {
        let mut prompts = Vec::from_iter((0..200).map(|number| document(9999) + &document(number)));
        prompts[150] += &document(150).repeat(5);
        let expected = [150]
            .into_iter()
            .chain((0..200).filter(|number| *number != 150));
        assert_eq!(
            groups_of(prompts),
            Vec::from_iter(expected.map(|number| vec![number]))
        );
    }

    #[test]
    fn a_document_with_very_many_questions_is_read_once_for_each_sixty_four() {
        let prompts = (0..2000).map(|number| format!("{}{number}?", document(number % 20)));
        let groups = groups_of(prompts.collect());
        assert_eq!(groups.len(), 40);
        assert!(
            groups
                .iter()
                .all(|group| group.iter().all(|request| request % 20 == group[0] % 20))
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn every_request_is_planned_once_and_a_group_shares_what_it_claims(
            paths in prop::collection::vec(prop::collection::vec(0..3usize, 0..5), 1..120),
        ) {
            let mut prompts = Vec::from_iter(paths.iter().map(|path| String::from_iter(path.iter().map(|step| document(*step)))));
            let plan = Plan::of(Vec::from_iter(0..prompts.len() as u32), &mut prompts).unwrap();
            let mut planned = Vec::new();
            for (members, shared) in plan.groups() {
                let start = |request: &RequestIndex| &prompts[*request as usize][..shared];
                prop_assert!(members.len() <= MAX_GROUP && members.iter().all(|request| start(request) == start(&members[0])));
                planned.extend_from_slice(members);
            }
            planned.sort_unstable();
            prop_assert_eq!(planned, Vec::from_iter(0..prompts.len() as u32));
        }
    }
}
