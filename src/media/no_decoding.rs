//! What a build without the feature `media` has in place of the decoders.

use crate::error::{Error, Result};

fn missing<T>() -> Result<T> {
    Err(Error::new("this build of llmjob lacks the feature `media`"))
}

pub(crate) mod picture {
    use super::{Result, missing};
    use crate::media::Picture;

    pub fn is_one(_bytes: &[u8]) -> bool {
        true
    }

    pub fn count_pages(_bytes: &[u8]) -> Result<usize> {
        missing()
    }

    pub fn prepare(_bytes: &[u8], _page: Option<usize>) -> Result<Picture> {
        missing()
    }
}

pub(crate) mod pdf {
    use std::sync::Arc;

    use super::{Result, missing};
    use crate::media::Picture;

    pub fn texts(_bytes: Vec<u8>, _wants_text: bool) -> Result<Vec<String>> {
        missing()
    }

    pub fn render(_bytes: Arc<Vec<u8>>, _page: usize) -> Result<Picture> {
        missing()
    }
}

pub(crate) mod audio {
    use std::fs::File;

    use super::{Result, missing};
    use crate::media::Clip;

    pub fn clips(
        _source: File,
        _max_seconds: usize,
        _take: impl FnMut(Clip) -> bool,
    ) -> Result<()> {
        missing()
    }
}
