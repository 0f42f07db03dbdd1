//! Comparing a batch's outputs with what they must be.

use anyhow::{Result, bail};

use super::calls::{Batch, Kind};
use super::expected::{Fp8, Inputs};

/// Holds every byte of every rank's output arena to what it must be.
pub(super) fn check(batch: &Batch, inputs: &Inputs, actual: &[Vec<u8>]) -> Result<()> {
    let ends = batch.calls.iter().skip(1).map(|call| call.output_bytes).chain([batch.output_bytes]);
    for (call, end) in batch.calls.iter().zip(ends) {
        let (results, dtype) = (inputs.results(call)?, call.dtype);
        let (mut normed, mut fp8) = (None, Fp8::default());
        if let Kind::Norm { hidden, gives_fp8, .. } = call.kind {
            let first = normed.insert(&actual[0][call.outputs(0)][..results[0].len()]);
            if !inputs.is_norm_of(first, &inputs.shared_result(call)?, dtype, hidden) {
                bail!("rank 0 has a wrong norm from {call:?}");
            }
            if gives_fp8 {
                fp8 = Fp8::of(first, dtype, hidden);
            }
        }
        for (rank, (arena, result)) in actual.iter().zip(results).enumerate() {
            let (mut expected, start) =
                (vec![0; end - call.output_bytes], call.outputs(rank).start - call.output_bytes);
            let (place, after) = expected[start..].split_at_mut(result.len());
            if call.in_place {
                place.copy_from_slice(&dtype.to_bytes(inputs.input(call, rank)));
            }
            for written in call.written(rank, actual.len()) {
                let bytes = written.start * dtype.size()..written.end * dtype.size();
                place[bytes.clone()].copy_from_slice(&normed.unwrap_or(&result)[bytes]);
            }
            let residual = call.residual(rank, actual.len());
            let bytes = residual.start * dtype.size()..residual.end * dtype.size();
            after[bytes.clone()].copy_from_slice(&result[bytes]);
            for (place, bytes) in [(call.scales(), &fp8.scales), (call.codes(rank), &fp8.codes)] {
                expected[place.start - call.output_bytes..][..place.len()].copy_from_slice(bytes);
            }
            if let Some(byte) =
                expected.iter().zip(&arena[call.output_bytes..]).position(|(a, b)| a != b)
            {
                let element = (byte as isize - start as isize).div_euclid(dtype.size() as isize);
                let buffers = if batch.is_registered { "registered" } else { "ordinary" };
                bail!(
                    "rank {rank} has a wrong element {element} from {call:?}, with {buffers} buffers"
                );
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::soak::ON_EMULATOR;
    use crate::soak::rig::Rig;
    use rankfold::Communicator;

    #[test]
    fn a_flipped_sign_anywhere_in_an_arena_is_found() {
        let (mut rng, device) = (fastrand::Rng::with_seed(1), rankfold::Device::emulator());
        let comms = Communicator::for_devices(&[device.clone(), device]).unwrap();
        let mut rig = Rig::new(comms, ON_EMULATOR.max_len, &mut rng).unwrap();
        for _ in 0..4 {
            let batch = Batch::random(2, ON_EMULATOR, &mut rng);
            let mut arenas = rig.run(&batch, 1, &mut rng).unwrap();
            for _ in 0..50 {
                let (rank, byte) = (rng.usize(..2), rng.usize(..batch.output_bytes));
                arenas[rank][byte] ^= 0x80;
                assert!(
                    check(&batch, &rig.inputs[0], &arenas).is_err(),
                    "byte {byte} of rank {rank}"
                );
                arenas[rank][byte] ^= 0x80;
            }
        }
    }
}
