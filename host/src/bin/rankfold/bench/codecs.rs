//! Timing the codecs on one GPU.

use anyhow::Result;

use super::cases::{Inputs, count_different};
use super::report::{Report, SingleRow};
use super::stopwatch::Stopwatch;
use rankfold::{Codec, Coder, Device, Queue, bf16};

pub(super) const CODECS: [Codec; 5] = [Codec::Raw, Codec::Q8, Codec::Q6, Codec::Q4, Codec::Q3];

const LEN: usize = 1 << 26;
/// The values repeat after a prime number of tiles, so that the CPU has little to encode.
const PERIOD: usize = 127 * Codec::TILE_LEN;
/// Calls go round this many buffers, so that none finds its data in the cache.
const BUFFERS: usize = 3;
const CALLS: usize = 4 * BUFFERS;

pub(super) fn measure(device: &Device, inputs: &Inputs, report: &mut Report) -> Result<()> {
    let queue = Queue::new(device)?;
    let (coder, stopwatch) = (Coder::new(&queue)?, Stopwatch::new(std::slice::from_ref(&queue))?);
    let period = &inputs.ranks[0][..PERIOD];
    let values = &period.repeat(LEN.div_ceil(PERIOD))[..LEN];
    let sources = [(); BUFFERS].map(|()| queue.upload(values));
    let sources = sources.into_iter().collect::<Result<Vec<_>, _>>()?;
    for codec in CODECS {
        let bytes = codec.encoded_bytes::<bf16>(LEN);
        let mut encoded =
            (0..BUFFERS).map(|_| queue.zeros(bytes)).collect::<Result<Vec<_>, _>>()?;
        let mut decoded = (0..BUFFERS).map(|_| queue.zeros(LEN)).collect::<Result<Vec<_>, _>>()?;
        let expected = codec.encode(period);
        let mut row = |name: &str, samples, wrong| {
            let op = format!("{name}_{codec}");
            report.single_row(SingleRow { op, len: LEN, bytes: 2 * LEN + bytes, samples, wrong })
        };

        let encode =
            |call| coder.encode(codec, &sources[call % BUFFERS], &mut encoded[call % BUFFERS]);
        let samples =
            stopwatch.sample(&[queue.capture(|| (0..CALLS).try_for_each(encode))?], CALLS)?;
        let actual = encoded[0].to_vec()?;
        let wrong = actual.chunks(expected.len()).filter(|part| !expected.starts_with(part));
        row("encode", samples, wrong.count())?;

        let decode =
            |call| coder.decode(codec, &encoded[call % BUFFERS], &mut decoded[call % BUFFERS]);
        let samples =
            stopwatch.sample(&[queue.capture(|| (0..CALLS).try_for_each(decode))?], CALLS)?;
        let (actual, expected) = (decoded[0].to_vec()?, codec.decode(&expected, PERIOD)?);
        row(
            "decode",
            samples,
            actual.chunks(PERIOD).map(|part| count_different(part, &expected)).sum(),
        )?;
    }
    Ok(())
}
