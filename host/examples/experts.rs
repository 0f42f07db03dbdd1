//! Expert parallelism: each rank routes its tokens to the experts' ranks and back, by uneven
//! all-to-alls.

use std::ops::Range;

use rankfold::{Buffer, Communicator, Device, Result};

pub(crate) const WORLD: usize = 4;
const TOKENS: usize = 48;

/// One token's activations.
pub(crate) type Token = [f32; 16];

fn main() -> Result<()> {
    let mut ranks = Communicator::for_devices(&vec![Device::auto()?; WORLD])?;
    let tokens = Vec::from_iter((0..WORLD).map(tokens_of));
    let (results, loads) = layer(&mut ranks, &tokens)?;
    println!("the experts got {loads:?} tokens");
    for (token, result) in tokens.iter().flatten().zip(results.iter().flatten()) {
        assert_eq!(*result, expert(route(token), *token));
    }
    println!("every token came back from its own expert");
    Ok(())
}

pub(crate) fn tokens_of(rank: usize) -> Vec<Token> {
    (0..TOKENS)
        .map(|token| std::array::from_fn(|i| ((token * token + rank + i) % 11) as f32))
        .collect()
}

/// Stands for the router. Some experts are much more popular than others.
pub(crate) fn route(token: &Token) -> usize {
    (token[0] as usize).isqrt()
}

/// Stands for an expert's kernels.
pub(crate) fn expert(number: usize, token: Token) -> Token {
    token.map(|value| value * (2 + number) as f32)
}

/// Gives each rank's results in its tokens' order, and the number of tokens that each expert got.
pub(crate) fn layer(
    ranks: &mut [Communicator],
    tokens: &[Vec<Token>],
) -> Result<(Vec<Vec<Token>>, Vec<usize>)> {
    // Each rank sorts its tokens by expert, and tells every expert how many will come.
    let (mut orders, mut sent, mut sorted, mut counts) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for (comm, tokens) in ranks.iter().zip(tokens) {
        let order = orders.push_mut(Vec::from_iter(0..tokens.len()));
        order.sort_by_key(|&at| route(&tokens[at]));
        let count = |number| tokens.iter().filter(|token| route(token) == number).count() as u32;
        let own = Vec::from_iter((0..WORLD).map(count));
        sent.push(ranges(&own));
        sorted.push(comm.queue().upload(&Vec::from_iter(order.iter().map(|&at| tokens[at])))?);
        counts.push(comm.queue().upload(&own)?);
    }
    ranks.iter_mut().zip(&mut counts).try_for_each(|(comm, counts)| comm.all_to_all(counts))?;
    let received =
        counts.iter().map(|counts| Ok(ranges(&counts.to_vec()?))).collect::<Result<Vec<_>>>()?;
    let loads = Vec::from_iter(received.iter().map(|parts| parts[WORLD - 1].end));

    let batches = ranks.iter().map(|comm| comm.queue().zeros(loads[comm.rank()]));
    let mut batches = batches.collect::<Result<Vec<Buffer<Token>>>>()?;
    for (rank, comm) in ranks.iter_mut().enumerate() {
        comm.all_to_all_uneven(&sorted[rank], &sent[rank], &mut batches[rank], &received[rank])?;
    }
    for (rank, batch) in batches.iter_mut().enumerate() {
        batch
            .write(&Vec::from_iter(batch.to_vec()?.into_iter().map(|token| expert(rank, token))))?;
    }
    // The way back has the same parts.
    for (rank, comm) in ranks.iter_mut().enumerate() {
        comm.all_to_all_uneven(&batches[rank], &received[rank], &mut sorted[rank], &sent[rank])?;
    }
    let mut results = tokens.to_vec();
    for ((results, order), sorted) in results.iter_mut().zip(orders).zip(&sorted) {
        order.into_iter().zip(sorted.to_vec()?).for_each(|(at, result)| results[at] = result);
    }
    Ok((results, loads))
}

/// Parts of these lengths, one after the other.
fn ranges(counts: &[u32]) -> Vec<Range<usize>> {
    let next =
        |end: &mut usize, &count: &u32| Some(std::mem::replace(end, *end + count as usize)..*end);
    counts.iter().scan(0, next).collect()
}
