//! Dealing a model's elements out to the ranks.
//!
//! The tensors lie one after another in a *layout*, which is cut into buckets from its end, and each bucket
//! into a part for each rank. A *piece* is what a tensor has in one part.

use std::ops::Range;

use crate::train::list::Tensor;
use crate::train::state::{self, Extent};

/// Tensors and parts start on a pack, whatever their type.
const ALIGNMENT: usize = 8;

/// The same on every rank.
pub(super) struct Shards {
    /// In the order of the model.
    pieces: Vec<Piece>,
    /// In the order in which they are sent.
    pub buckets: Vec<Bucket>,
    /// Of the layout, which is a multiple of the number of ranks.
    pub len: usize,
    lens: Vec<usize>,
    world: usize,
}

pub(super) struct Bucket {
    /// In the layout.
    pub place: Range<usize>,
    /// The first tensor that it has a piece of.
    pub first_tensor: usize,
    /// The number of each rank's first piece, and then that of the end.
    firsts: Vec<usize>,
}

struct Piece {
    tensor: usize,
    /// Its elements in that.
    within: Range<usize>,
    /// In the layout.
    offset: usize,
    /// In its rank's state.
    state_offset: usize,
}

impl Shards {
    /// The tensors have 2^40 elements at most. A bucket has `bucket_len`, rounded up to whole parts.
    pub fn new(lens: Vec<usize>, world: usize, bucket_len: usize) -> Self {
        let (mut offsets, mut end) = (Vec::new(), 0);
        for len in &lens {
            offsets.push(end);
            end = (end + len).next_multiple_of(ALIGNMENT);
        }
        let len = end.next_multiple_of(ALIGNMENT * world);
        let bucket_len = bucket_len.min(len).max(1).next_multiple_of(ALIGNMENT * world);
        let (mut pieces, mut buckets, mut tensor) = (Vec::<Piece>::new(), Vec::new(), 0);
        for later in (0..len.div_ceil(bucket_len)).rev() {
            let place = len.saturating_sub((later + 1) * bucket_len)..len - later * bucket_len;
            let (part_len, mut firsts) = (place.len() / world, vec![pieces.len()]);
            for part in place.clone().step_by(part_len) {
                while let Some(&offset) =
                    offsets.get(tensor).filter(|&&offset| offset < part + part_len)
                {
                    let (from, to) =
                        (offset.max(part), (offset + lens[tensor]).min(part + part_len));
                    if from < to {
                        let state_offset = place.start / world + from - part;
                        pieces.push(Piece {
                            tensor,
                            within: from - offset..to - offset,
                            offset: from,
                            state_offset,
                        });
                    }
                    if to < offset + lens[tensor] {
                        break;
                    }
                    tensor += 1;
                }
                firsts.push(pieces.len());
            }
            // The padding is shorter than a bucket, so each has a piece.
            buckets.push(Bucket { place, first_tensor: pieces[firsts[0]].tensor, firsts });
        }
        buckets.reverse();
        Self { pieces, buckets, len, lens, world }
    }

    /// All pieces of these tensors, which have the model's lengths, at their places in the layout.
    pub fn cut(&self, tensors: &[Tensor]) -> Vec<Tensor> {
        self.pieces.iter().map(|piece| piece.of(tensors, piece.offset)).collect()
    }

    /// Those of one rank, at their places in its state.
    pub fn cut_for(&self, rank: usize, tensors: &[Tensor]) -> Vec<Tensor> {
        self.pieces_of(rank).map(|piece| piece.of(tensors, piece.state_offset)).collect()
    }

    pub fn extent(&self, rank: usize) -> Extent {
        let starts = Vec::from_iter(
            self.lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))),
        );
        let in_state = |Piece { tensor, within, state_offset, .. }: &Piece| state::Piece {
            start: starts[*tensor] + within.start,
            place: *state_offset..state_offset + within.len(),
        };
        let pieces = self.pieces_of(rank).map(in_state).collect();
        Extent {
            lens: self.lens.clone(),
            rank,
            world: self.world,
            pieces,
            array_len: self.len / self.world,
        }
    }

    fn pieces_of(&self, rank: usize) -> impl Iterator<Item = &Piece> {
        self.buckets.iter().rev().flat_map(move |bucket| &self.pieces[bucket.pieces_of(rank)])
    }
}

impl Bucket {
    pub fn pieces(&self) -> Range<usize> {
        self.firsts[0]..self.firsts[self.firsts.len() - 1]
    }

    pub fn pieces_of(&self, rank: usize) -> Range<usize> {
        self.firsts[rank]..self.firsts[rank + 1]
    }
}

impl Piece {
    fn of(&self, tensors: &[Tensor], offset: usize) -> Tensor {
        let whole = &tensors[self.tensor];
        Tensor {
            address: whole.address_of(self.within.start),
            len: self.within.len(),
            offset,
            ..whole.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn each_element_is_in_one_rank_s_part_and_state(
            lens in proptest::collection::vec(prop_oneof![Just(0), 0..200usize], 0..8),
            world in 1..9usize,
            bucket_len in prop_oneof![0..300usize, Just(usize::MAX)],
        ) {
            let (shards, total) = (Shards::new(lens.clone(), world, bucket_len), lens.iter().sum());
            prop_assert!(shards.len < total + ALIGNMENT * (lens.len() + world));
            let mut holders = vec![0; total];
            for rank in 0..world {
                let Extent { pieces, array_len, .. } = shards.extent(rank);
                prop_assert!(pieces.is_sorted_by(|a, b| a.start < b.start && a.place.end <= b.place.start));
                for piece in pieces {
                    prop_assert!(piece.place.end <= array_len);
                    holders[piece.start..][..piece.place.len()].iter_mut().for_each(|count| *count += 1);
                }
                for bucket in &shards.buckets {
                    let (part_len, pieces) = (bucket.place.len() / world, &shards.pieces[bucket.pieces_of(rank)]);
                    let start = bucket.place.start + rank * part_len;
                    for piece in pieces {
                        prop_assert!(start <= piece.offset && piece.offset + piece.within.len() <= start + part_len);
                        prop_assert!(piece.tensor >= bucket.first_tensor);
                    }
                }
            }
            prop_assert_eq!(holders, vec![1; total]);
        }
    }
}
