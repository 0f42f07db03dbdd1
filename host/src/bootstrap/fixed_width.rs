//! Fields whose bytes every release can read: numbers are little-endian `u64`, and text follows its
//! length. `postcard` would otherwise write numbers of variable width.

pub(super) mod number {
    use serde::de::Error;
    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(number: &usize, to: S) -> Result<S::Ok, S::Error> {
        postcard::fixint::le::serialize(&(*number as u64), to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<usize, D::Error> {
        postcard::fixint::le::deserialize::<_, u64>(from)?.try_into().map_err(Error::custom)
    }
}

pub(super) mod nanoseconds {
    use std::time::Duration;

    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(duration: &Duration, to: S) -> Result<S::Ok, S::Error> {
        postcard::fixint::le::serialize(&u64::try_from(duration.as_nanos()).unwrap_or(u64::MAX), to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
        postcard::fixint::le::deserialize(from).map(Duration::from_nanos)
    }
}

pub(super) mod text {
    use std::fmt;

    use serde::de::{Error, SeqAccess, Visitor};
    use serde::ser::SerializeTuple;
    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(text: &str, to: S) -> Result<S::Ok, S::Error> {
        let mut fields = to.serialize_tuple(1 + text.len())?;
        fields.serialize_element(&(text.len() as u64).to_le_bytes())?;
        text.bytes().try_for_each(|byte| fields.serialize_element(&byte))?;
        fields.end()
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
        from.deserialize_tuple(usize::MAX, Text)
    }

    struct Text;

    impl<'de> Visitor<'de> for Text {
        type Value = String;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a length and as many bytes")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<String, A::Error> {
            let cut = || Error::custom("the text is cut short");
            let len = u64::from_le_bytes(fields.next_element()?.ok_or_else(cut)?);
            let bytes = (0..len).map(|_| fields.next_element::<u8>()?.ok_or_else(cut));
            String::from_utf8(bytes.collect::<Result<_, _>>()?).map_err(Error::custom)
        }
    }
}
