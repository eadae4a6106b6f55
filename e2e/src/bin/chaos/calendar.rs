//! The wall clock that the shifted programs share.

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use e2e::ControlPlane;
use jiff::{SignedDuration, Timestamp};

pub(crate) struct Calendar {
    pub(crate) file: PathBuf,
    offset: Cell<SignedDuration>,
}

impl Calendar {
    pub(crate) fn new(plane: &ControlPlane) -> Result<Self> {
        Ok(Self { file: plane.write_file("clock-offset", "0")?, offset: Cell::default() })
    }

    pub(crate) fn now(&self) -> Timestamp {
        Timestamp::now() + self.offset.get()
    }

    pub(crate) fn jump(&self, span: SignedDuration) -> Result<()> {
        self.offset.set(self.offset.get() + span);
        let draft = self.file.with_extension("new");
        fs::write(&draft, self.offset.get().as_secs().to_string())?;
        Ok(fs::rename(draft, &self.file)?)
    }
}
