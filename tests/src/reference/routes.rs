//! The two algorithms that round more than once. A partial result of an average is a mean.

use rankfold::Op;

use super::fold;
use crate::data::Float;

/// Chunk `c` starts at rank `c`, and is rounded at each rank that it passes.
pub fn ring<T: Float>(op: Op, inputs: &[Vec<T>]) -> Vec<T> {
    let (world, len) = (inputs.len(), inputs[0].len());
    let mut result = Vec::new();
    for chunk in 0..world {
        let at = |hop: usize| {
            &inputs[(chunk + hop) % world][chunk * len / world..(chunk + 1) * len / world]
        };
        let mut partial = at(0).to_vec();
        for hop in 1..world {
            partial = fold(op, &[(at(hop), 1), (&partial, hop)]);
        }
        result.extend(partial);
    }
    result
}

/// Each group of consecutive ranks is folded and rounded, and then the groups' results are.
pub fn tree<T: Float>(op: Op, inputs: &[Vec<T>], size: Option<usize>) -> Vec<T> {
    let size = size.unwrap_or_else(|| (inputs.len() as f64).sqrt().ceil() as usize);
    let singles: Vec<_> = inputs.iter().map(|input| (&input[..], 1)).collect();
    let groups: Vec<_> = singles.chunks(size).map(|group| (fold(op, group), group.len())).collect();
    fold(op, &Vec::from_iter(groups.iter().map(|(result, ranks)| (&result[..], *ranks))))
}
