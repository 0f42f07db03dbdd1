//! The tile codecs on their own, on the device and on the CPU.

use proptest::prelude::*;
use proptest::sample::select;
use rankfold::{Codec, Coder, Error, Queue, ViewMut, bf16, f16};
use rankfold_tests::backend::Backend;
use rankfold_tests::data::{Float, Type, any_magnitude, awkward_groups, normal, within};
use rankfold_tests::guarded::Guarded;
use rankfold_tests::property::check;
use rankfold_tests::reference::accuracy::{assert_round_trip_bound, snr};
use rankfold_tests::reference::tiles::{self, CODECS, LOSSY, TILE, group_of};
use rankfold_tests::reference::{assert_same, convert};
use rankfold_tests::{on_both, with_type};

use crate::failures::bad_input::assert_refused;

/// A queue with its coder.
struct Rig {
    queue: Queue,
    coder: Coder,
    /// How far the values and the bytes are from alignment, each in its own elements.
    offsets: (usize, usize),
}

impl Rig {
    fn new(backend: Backend) -> Self {
        let queue = Queue::new(&backend.device()).unwrap();
        Self { coder: Coder::new(&queue).unwrap(), queue, offsets: (0, 0) }
    }

    fn buffers<T: Float>(&self, codec: Codec, len: usize) -> (Guarded<T>, Guarded<u8>) {
        let bytes = tiles::encoded_bytes::<T>(codec, len);
        (
            Guarded::at(&self.queue, len, self.offsets.0),
            Guarded::at(&self.queue, bytes, self.offsets.1),
        )
    }

    fn encode<T: Float>(&self, codec: Codec, values: &[T]) -> Vec<u8> {
        let (mut input, mut output) = self.buffers(codec, values.len());
        input.write(values);
        self.coder.encode(codec, input.view(), output.view_mut()).unwrap();
        output.read()
    }

    fn decode<T: Float>(&self, codec: Codec, encoded: &[u8], len: usize) -> Vec<T> {
        let (mut output, mut input) = self.buffers(codec, len);
        input.write(encoded);
        self.coder.decode(codec, input.view(), output.view_mut()).unwrap();
        output.read()
    }

    /// Decodes on the device and on the CPU, and checks both against the reference.
    fn checked_decode<T: Float>(&self, codec: Codec, encoded: &[u8], len: usize) -> Vec<T> {
        let what = format!("{len} of {:?} from {codec} at {:?}", T::TYPE, self.offsets);
        let expected = tiles::decode::<T>(codec, encoded, len);
        let decoded = self.decode(codec, encoded, len);
        for (side, values) in [("CPU", &codec.decode(encoded, len).unwrap()), ("device", &decoded)]
        {
            let what = format!("{what}, on the {side}");
            assert_same(values, &expected, &what);
            if codec == Codec::Raw {
                assert_bytes(bytemuck::cast_slice(values), bytemuck::cast_slice(&expected), &what);
            }
        }
        decoded
    }

    /// Goes both ways on the device and on the CPU, and checks all against the reference.
    fn round_trip<T: Float>(&self, codec: Codec, values: &[T]) -> (Vec<u8>, Vec<T>) {
        let what = format!("{} of {:?} to {codec} at {:?}", values.len(), T::TYPE, self.offsets);
        let (encoded, expected) = (self.encode(codec, values), tiles::encode(codec, values));
        assert_bytes(&codec.encode(values), &expected, &format!("{what}, on the CPU"));
        assert_bytes(&encoded, &expected, &format!("{what}, on the device"));
        let decoded = self.checked_decode(codec, &encoded, values.len());
        (encoded, decoded)
    }
}

#[track_caller]
fn assert_bytes(actual: &[u8], expected: &[u8], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}: length");
    if let Some(i) = actual.iter().zip(expected).position(|(a, e)| a != e) {
        panic!("{what}: byte {i} is {:#04x}, not {:#04x}", actual[i], expected[i]);
    }
}

/// Asserts the published signal-to-noise ratios on normal data, to 0.2 dB.
fn assert_snr<T: Float>(len: usize, round_trip: impl Fn(Codec, &[T]) -> Vec<T>) {
    let q8_and_q6 = if T::TYPE == Type::F16 { [45.5, 33.5] } else { [45.1, 33.4] };
    let values = [normal(&mut fastrand::Rng::with_seed(1), len, 1.0)];
    for (codec, expected) in LOSSY.into_iter().zip([q8_and_q6, [21.3, 15.2]].concat()) {
        let measured = snr(&values, &round_trip(codec, &values[0]));
        assert!((measured - expected).abs() <= 0.2, "{codec}, {:?}: {measured} dB", T::TYPE);
    }
}

/// A group for every `stride`th 16-bit pattern, which is its largest element, in changing places.
fn every_peak<T: Float>(stride: usize) -> Vec<T> {
    let mut rng = fastrand::Rng::with_seed(2);
    let value = |i: usize| {
        let peak = T::with_bits((group_of(i) * stride) as u32);
        if i % 64 / 2 == i / 64 % 32 {
            return peak;
        }
        let other = within(&mut rng, if peak.widen().is_finite() { peak } else { T::largest() });
        // The peak's opposite would take its place, or tie with it.
        if other.widen() == -peak.widen() { peak } else { other }
    };
    (0..32 * (1usize << 16).div_ceil(stride)).map(value).collect()
}

on_both! {
    fn the_reference_tiles_have_their_bytes(backend) {
        let rig = Rig::new(backend);
        let values = [1.0, -2.0, 3.0, -4.0, 5.0, -6.0, 7.0, 8.0].map(f16::from_f32);
        for (codec, first, base, scales, crc) in [
            (Codec::Q8, &[0x6E, 0x49, 0xA0, 0xC0, 0x25, 0x00, 0xE0, 0x00][..], 2048, [0, 0xAB, 0, 0xAC], 0xF5AC_2762),
            (Codec::Q6, &[0x2B, 0x09, 0x08, 0x08], 1536, [0, 0xB3, 0, 0xB4], 0x0CC5_F7DE),
            (Codec::Q4, &[0x57, 0x02, 0xCA, 0x0E], 1024, [0, 0xBB, 0, 0xBC], 0x4631_1280),
            (Codec::Q3, &[0xA7, 0x0D], 768, [0, 0xBF, 0, 0xC0], 0xA0F0_BD0F),
        ] {
            let (tile, _) = rig.round_trip(codec, &values);
            assert_eq!(&tile[..first.len()], first, "{codec}");
            assert_eq!(tile[base..base + 4], scales, "{codec}");
            assert_eq!(crc32fast::hash(&tile), crc, "{codec}");
        }
    }

    fn normal_data_has_the_published_snr(backend) {
        let rig = Rig::new(backend);
        for dtype in [Type::F16, Type::Bf16] {
            with_type!(dtype, T => assert_snr::<T>(backend.sized(1 << 16, 1 << 20), |codec, values| {
                rig.decode(codec, &rig.encode(codec, values), values.len())
            }));
        }
    }

    fn the_reciprocal_of_a_small_scale_does_not_overflow(backend) {
        let values = [normal::<f16>(&mut fastrand::Rng::with_seed(3), 8 * TILE, 1e-4)];
        let measured = snr(&values, &Rig::new(backend).round_trip(Codec::Q8, &values[0]).1);
        assert!(measured > 44.0, "{measured} dB");
    }

    fn a_small_constant_keeps_its_value_and_sign(backend) {
        let rig = Rig::new(backend);
        for value in [5e-6, -5e-6] {
            let values = [bf16::from_f32(value); 128];
            assert_eq!(rig.round_trip(Codec::Q8, &values).1, values);
        }
    }

    fn even_and_odd_positions_have_scales_of_their_own(backend) {
        let values = [1000.0, 0.01].map(f16::from_f32).repeat(100);
        assert_eq!(Rig::new(backend).round_trip(Codec::Q4, &values).1, values);
    }

    fn the_negative_peak_wins_a_tie_and_codes_round_to_even(backend) {
        let rig = Rig::new(backend);
        // The two groups have the tied peaks in opposite orders.
        let values = [8.0, -8.0, -8.0, 8.0, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5];
        let expected = [7.0, -8.0, -8.0, 7.0, 0.0, 2.0, 2.0, 0.0, -2.0, -2.0];
        for dtype in Type::ALL {
            with_type!(dtype, T => {
                let (_, decoded) = rig.round_trip(Codec::Q4, &values.map(T::narrow));
                assert_same(&decoded, &expected.map(T::narrow), "the decoded values");
            });
        }
    }

    fn zeros_of_either_sign_encode_as_padding_does(backend) {
        let rig = Rig::new(backend);
        for codec in LOSSY {
            let (encoded, decoded) = rig.round_trip(codec, &[-0.0f32; 100]);
            assert_bytes(&encoded, &codec.encode(&[0.0f32]), "the tile");
            assert_eq!(encoded[encoded.len() - 128..], [0; 128]);
            assert_same(&decoded, &[0.0; 100], "the decoded values");
        }
    }

    fn nan_or_infinity_spoils_its_group_and_no_other(backend) {
        let rig = Rig::new(backend);
        let spoilers = [(0, f32::NAN), (127, -f32::NAN), (158, f32::INFINITY), (2049, f32::NEG_INFINITY)];
        for (dtype, codec) in Type::ALL.into_iter().flat_map(|dtype| LOSSY.map(|codec| (dtype, codec))) {
            with_type!(dtype, T => {
                let (mut values, mut expected) = ([1.0; 2100], [1.0; 2100]);
                for (place, spoiler) in spoilers {
                    values[place] = spoiler;
                    (0..2100).filter(|&i| group_of(i) == group_of(place)).for_each(|i| expected[i] = f32::NAN);
                }
                let (encoded, decoded) = rig.round_trip(codec, &convert::<f32, T>(&values));
                assert_same(&decoded, &convert(&expected), "the decoded values");
                for (place, _) in spoilers {
                    assert_eq!(encoded[tiles::scale_place::<T>(codec, place)..][..2], [0xFF, 0x7F]);
                }
            });
        }
    }

    fn any_length_works(backend) {
        let (rig, mut rng) = (Rig::new(backend), fastrand::Rng::with_seed(4));
        for len in [0, 1, 2, 7, 8, 9, 63, 64, 65, 255, 257, 2040, 2047, 2048, 2049, 3 * TILE + 5] {
            for (dtype, codec) in Type::ALL.into_iter().flat_map(|dtype| CODECS.map(|codec| (dtype, codec))) {
                with_type!(dtype, T => drop(rig.round_trip(codec, &awkward_groups::<T>(&mut rng, len))));
            }
        }
    }

    fn there_may_be_more_tiles_than_blocks(backend) {
        let rig = Rig::new(backend);
        // A period that is no multiple of a tile, so that a misplaced tile would show.
        let period = awkward_groups::<bf16>(&mut fastrand::Rng::with_seed(5), 67 * 64);
        let values = period.repeat(backend.sized(20, 1100));
        for codec in [Codec::Raw, Codec::Q6] {
            let encoded = codec.encode(&values);
            assert_bytes(&rig.encode(codec, &values), &encoded, "the tiles");
            let decoded = rig.decode::<bf16>(codec, &encoded, values.len());
            assert_same(&decoded, &codec.decode(&encoded, values.len()).unwrap(), "the values");
        }
    }

    fn either_buffer_may_be_misaligned(backend) {
        let (mut rig, mut rng) = (Rig::new(backend), fastrand::Rng::with_seed(6));
        for offsets in [(1, 0), (2, 0), (4, 0), (0, 1), (0, 2), (0, 4), (0, 8), (7, 15)] {
            rig.offsets = offsets;
            for (dtype, codec) in Type::ALL.into_iter().flat_map(|dtype| CODECS.map(|codec| (dtype, codec))) {
                with_type!(dtype, T => drop(rig.round_trip(codec, &awkward_groups::<T>(&mut rng, TILE + 75))));
            }
        }
    }

    fn any_bytes_decode(backend) {
        let (rig, mut rng) = (Rig::new(backend), fastrand::Rng::with_seed(7));
        let len = backend.sized(4, 64) * TILE - 3;
        for (dtype, codec) in Type::ALL.into_iter().flat_map(|dtype| CODECS.map(|codec| (dtype, codec))) {
            with_type!(dtype, T => {
                let mut encoded = vec![0; tiles::encoded_bytes::<T>(codec, len)];
                rng.fill(&mut encoded);
                // Zero, the least subnormal, the largest values, infinities and NaNs of both types.
                let rare = [0u16, 1, 0x7BFF, 0x7C00, 0x7C01, 0x7F7F, 0x7F80, 0x7F81, 0x7FFF];
                for (run, scale) in rare.into_iter().enumerate().filter(|_| codec != Codec::Raw) {
                    let both_signs = [scale, scale | 0x8000].map(u16::to_le_bytes);
                    encoded[tiles::scale_place::<T>(codec, 64 * run)..][..4].copy_from_slice(both_signs.as_flattened());
                }
                rig.checked_decode::<T>(codec, &encoded, len);
            });
        }
    }

    fn every_element_is_within_the_bound(backend) {
        let rig = Rig::new(backend);
        let case = (select(&Type::ALL[..]), select(&LOSSY[..]), 1..backend.sized(3, 8) * TILE, any::<u64>());
        check(backend.sized(600, 150), case, |(dtype, codec, len, seed)| with_type!(dtype, T => {
            let values = any_magnitude::<T>(&mut fastrand::Rng::with_seed(seed), len);
            let (encoded, decoded) = rig.round_trip(codec, &values);
            assert_round_trip_bound(codec, &values, &encoded, &decoded);
        }));
    }

    /// The CPU's codec stands in for the reference, which is slower and checks it on the same data.
    fn every_16_bit_peak_is_coded_as_on_the_cpu(backend) {
        let rig = Rig::new(backend);
        for dtype in [Type::F16, Type::Bf16] {
            with_type!(dtype, T => {
                let values = every_peak::<T>(backend.sized(7, 1));
                for codec in LOSSY {
                    let (encoded, what) = (codec.encode(&values), format!("{codec}, {dtype:?}"));
                    assert_bytes(&rig.encode(codec, &values), &encoded, &what);
                    let decoded = rig.decode::<T>(codec, &encoded, values.len());
                    assert_same(&decoded, &codec.decode(&encoded, values.len()).unwrap(), &what);
                }
            });
        }
    }

    fn a_graph_codes_new_values_and_outlives_its_coder(backend) {
        const LEN: usize = TILE + 9;
        let (rig, mut rng) = (Rig::new(backend), fastrand::Rng::with_seed(8));
        let (mut values, mut encoded) = rig.buffers::<bf16>(Codec::Q3, LEN);
        let untouched = encoded.read();
        let graph = rig.queue.capture(|| {
            rig.coder.encode(Codec::Q3, values.view(), encoded.view_mut())?;
            rig.coder.decode(Codec::Q3, encoded.view(), values.view_mut())
        });
        let graph = graph.unwrap();
        drop(rig);
        assert_bytes(&encoded.read(), &untouched, "after the capture");
        for _ in 0..3 {
            let fresh = awkward_groups(&mut rng, LEN);
            values.write(&fresh);
            graph.replay().unwrap();
            let expected = tiles::encode(Codec::Q3, &fresh);
            assert_bytes(&encoded.read(), &expected, "the tiles");
            assert_same(&values.read(), &tiles::decode(Codec::Q3, &expected, LEN), "the values");
        }
    }

    fn wrong_buffers_are_refused_and_left_alone(backend) {
        let rig = Rig::new(backend);
        let (queue, coder, codec) = (&rig.queue, &rig.coder, Codec::Q4);
        let mut values = queue.upload(&[1.0f32; 1000]).unwrap();
        for wrong in [0, 1151, 1153, 2304] {
            let mut encoded = queue.zeros::<u8>(wrong).unwrap();
            let cause = format!("`encoded` has {wrong} elements, but 1152 are needed");
            assert_refused(coder.encode(codec, &values, &mut encoded), &cause);
            assert_refused(coder.decode(codec, &encoded, &mut values), &cause);
            assert_refused(codec.decode::<f32>(&vec![0; wrong], 1000), &cause);
            assert_eq!(encoded.to_vec().unwrap(), vec![0; wrong]);
        }
        let mut encoded = queue.zeros::<u8>(1152).unwrap();
        assert!(matches!(coder.encode(codec, values.slice(..0).unwrap(), &mut encoded), Err(Error::Length { .. })));

        let other = Queue::new(queue.device()).unwrap();
        let (mut foreign_values, mut foreign_bytes) = (other.zeros::<f32>(1000).unwrap(), other.zeros::<u8>(1152).unwrap());
        assert_refused(coder.encode(codec, &foreign_values, &mut encoded), "`values` belongs to another queue");
        assert_refused(coder.decode(codec, &encoded, &mut foreign_values), "`values` belongs to another queue");
        assert_refused(coder.encode(codec, &values, &mut foreign_bytes), "`encoded` belongs to another queue");
        assert_refused(coder.decode(codec, &foreign_bytes, &mut values), "`encoded` belongs to another queue");
        assert_eq!(values.to_vec().unwrap(), [1.0; 1000]);
        assert_eq!(encoded.to_vec().unwrap(), [0; 1152]);
    }

    fn buffers_may_touch_but_not_overlap(backend) {
        let rig = Rig::new(backend);
        let mut buffer = rig.queue.upload(&[1.0f32; 2 * TILE]).unwrap();
        let start = buffer.address();
        // SAFETY: the bytes lie in the buffer, which outlives the last wait. Only a call that is
        // refused gets them together with values that they overlap.
        let bytes = |offset: u64, len| unsafe { ViewMut::<u8>::from_raw_parts(&rig.queue, start + offset, len).unwrap() };
        for (codec, offset, len) in [(Codec::Q4, 0, 1152), (Codec::Q4, 8191, 1152), (Codec::Raw, 0, 8192)] {
            let encoding = rig.coder.encode(codec, buffer.slice(..TILE).unwrap(), bytes(offset, len));
            let decoding = rig.coder.decode(codec, &bytes(offset, len), buffer.slice_mut(..TILE).unwrap());
            for outcome in [encoding, decoding] {
                assert!(matches!(outcome, Err(Error::Overlap { .. })), "{codec} at {offset}: {outcome:?}");
            }
        }
        rig.coder.encode(Codec::Q4, buffer.slice(..TILE).unwrap(), bytes(8192, 1152)).unwrap();
        rig.coder.decode(Codec::Q4, &bytes(8192, 1152), buffer.slice_mut(..TILE).unwrap()).unwrap();
        assert_eq!(buffer.to_vec().unwrap()[..TILE], [1.0; TILE]);
    }
}

#[test]
fn the_format_has_its_names_and_sizes() {
    assert_eq!((Codec::FORMAT_VERSION, Codec::TILE_LEN), (1, TILE));
    assert_eq!(CODECS.map(|codec| codec.to_string()), ["raw", "q8", "q6", "q4", "q3"]);
    for (dtype, codec) in Type::ALL.into_iter().flat_map(|t| CODECS.map(|codec| (t, codec))) {
        for len in [0, 1, TILE - 1, TILE, TILE + 1, (1 << 40) + 1] {
            with_type!(dtype, T => assert_eq!(codec.encoded_bytes::<T>(len), tiles::encoded_bytes::<T>(codec, len)));
        }
    }
}

#[test]
fn a_size_saturates_only_when_it_does_not_fit() {
    assert_eq!(Codec::Raw.encoded_bytes::<f16>(usize::MAX / 2), usize::MAX);
    assert_eq!(Codec::Q8.encoded_bytes::<f32>(usize::MAX), usize::MAX);
    assert_eq!(Codec::Q3.encoded_bytes::<f32>(usize::MAX), usize::MAX.div_ceil(TILE) * 896);
    for codec in CODECS {
        assert!(matches!(codec.decode::<f32>(&[], usize::MAX), Err(Error::Length { .. })));
    }
}

#[test]
fn normal_data_has_the_published_snr_on_the_cpu() {
    for dtype in [Type::F16, Type::Bf16] {
        with_type!(dtype, T => assert_snr::<T>(1 << 20, |codec, values| {
            codec.decode(&codec.encode(values), values.len()).unwrap()
        }));
    }
}

#[test]
fn every_16_bit_peak_is_coded_right_on_the_cpu() {
    for dtype in [Type::F16, Type::Bf16] {
        with_type!(dtype, T => {
            let values = every_peak::<T>(1);
            for codec in LOSSY {
                let (encoded, what) = (codec.encode(&values), format!("{codec}, {dtype:?}"));
                assert_bytes(&encoded, &tiles::encode(codec, &values), &what);
                let decoded = codec.decode::<T>(&encoded, values.len()).unwrap();
                assert_same(&decoded, &tiles::decode(codec, &encoded, values.len()), &what);
                assert_round_trip_bound(codec, &values, &encoded, &decoded);
            }
        });
    }
}
