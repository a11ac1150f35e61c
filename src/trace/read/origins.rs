//! Who asked for a block: its call stack and its label, each stored once however often it recurs.

use indexmap::IndexSet;

/// An index into the texts of [`Origins`]. The default is the empty text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Text(pub(super) u32);

/// An index into [`Origins`]. The default is the origin with no frames and no label.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OriginId(u32);

/// One call of a call stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub file: Text,
    /// It is 0 if the file does not give it.
    pub line: u32,
    pub function: Text,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Origin {
    /// The innermost call is the first.
    pub frames: Box<[Frame]>,
    pub label: Text,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origins {
    texts: IndexSet<Box<str>>,
    origins: IndexSet<Origin>,
    bytes: u64,
}

/// About what a set spends on an entry, besides the entry's contents.
const ENTRY_BYTES: usize = 64;

impl Default for Origins {
    fn default() -> Self {
        Self { texts: ["".into()].into(), origins: [Origin::default()].into(), bytes: 0 }
    }
}

impl Origins {
    pub fn text(&self, text: Text) -> &str {
        &self.texts[text.0 as usize]
    }

    pub fn get(&self, id: OriginId) -> &Origin {
        &self.origins[id.0 as usize]
    }

    /// The memory that this takes. The readers limit it, which keeps the indices within `u32`.
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn add_text(&mut self, bytes: &[u8]) -> Text {
        let text = String::from_utf8_lossy(bytes);
        let index = self.texts.get_index_of(&*text).unwrap_or_else(|| {
            self.bytes += (ENTRY_BYTES + text.len()) as u64;
            self.texts.insert_full(text.into()).0
        });
        Text(index as u32)
    }

    pub(super) fn add(&mut self, origin: Origin) -> OriginId {
        let bytes = ENTRY_BYTES + size_of_val(&*origin.frames);
        let (index, is_new) = self.origins.insert_full(origin);
        self.bytes += if is_new { bytes as u64 } else { 0 };
        OriginId(index as u32)
    }
}
