//! The tree of files and directories, and the changes of names that are not yet on the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Component, Path};

use fastrand::Rng;
use highwater_env::fs::Metadata;
use rustix::io::Errno;

use super::pages::Pages;

const ROOT: usize = 0;

/// An inode's number is its index. None is freed while the power is on, so an open file outlives its name.
#[derive(Clone)]
pub struct Inodes {
    inodes: Vec<Inode>,
    /// Each of these is atomic. They may reach the disk in any order, unless they concern the same name.
    unsynced: Vec<Vec<NameChange>>,
}

#[derive(Clone)]
pub struct Inode {
    contents: Contents,
    pub mode: u32,
    is_linked: bool,
    pub is_locked: bool,
}

#[derive(Clone)]
pub enum Contents {
    File(Pages),
    Directory(Directory),
}

#[derive(Clone, Default)]
pub struct Directory {
    current: Entries,
    synced: Entries,
}

type Entries = BTreeMap<OsString, usize>;
/// A directory's inode, and a name in it.
type Place = (usize, OsString);
/// What a place holds from now on.
type NameChange = (Place, Option<usize>);

impl Default for Inodes {
    fn default() -> Self {
        let mut inodes = Self { inodes: Vec::new(), unsynced: Vec::new() };
        inodes.add(Contents::Directory(Directory::default()), 0o755);
        inodes
    }
}

impl Inodes {
    pub fn after_kill(&self) -> Self {
        let mut copy = self.clone();
        copy.inodes.iter_mut().for_each(|inode| inode.is_locked = false);
        copy
    }

    /// Returns what was synced. With `random`, some of the rest has reached the disk too.
    pub fn after_power_loss(&self, mut random: Option<&mut Rng>) -> Self {
        let mut source = self.clone();
        if let Some(random) = &mut random {
            let share_written = [0.0, 0.5, 0.9, 1.0][random.usize(..4)];
            let mut lost = BTreeSet::new();
            for changes in &self.unsynced {
                if random.f64() < share_written && changes.iter().all(|(place, _)| !lost.contains(place)) {
                    source.apply(changes, |directory| &mut directory.synced);
                } else {
                    lost.extend(changes.iter().map(|(place, _)| place));
                }
            }
        }
        let mut copy = Self { inodes: Vec::new(), unsynced: Vec::new() };
        copy.copy_synced(&source, ROOT, &mut random);
        copy
    }

    pub fn inode(&mut self, number: usize) -> &mut Inode {
        &mut self.inodes[number]
    }

    pub fn pages(&mut self, inode: usize) -> Result<&mut Pages, Errno> {
        match &mut self.inodes[inode].contents {
            Contents::File(pages) => Ok(pages),
            Contents::Directory(_) => Err(Errno::ISDIR),
        }
    }

    pub fn entries(&self, inode: usize) -> Result<&Entries, Errno> {
        match &self.inodes[inode].contents {
            Contents::Directory(directory) => Ok(&directory.current),
            Contents::File(_) => Err(Errno::NOTDIR),
        }
    }

    pub fn metadata(&self, number: usize) -> Metadata {
        let inode = &self.inodes[number];
        let (len, is_dir) = match &inode.contents {
            Contents::File(pages) => (pages.bytes().len() as u64, false),
            Contents::Directory(_) => (0, true),
        };
        Metadata { len, is_dir, mode: inode.mode, inode: number as u64, links: inode.is_linked.into(), allocated: len }
    }

    pub fn used_bytes(&self) -> u64 {
        (0..self.inodes.len()).map(|inode| self.metadata(inode)).map(|found| found.len * found.links).sum()
    }

    pub fn find(&self, path: &Path) -> Result<usize, Errno> {
        path.components().try_fold(ROOT, |inode, component| match component {
            Component::Normal(name) => self.entries(inode)?.get(name).copied().ok_or(Errno::NOENT),
            Component::RootDir | Component::CurDir => Ok(inode),
            Component::ParentDir | Component::Prefix(_) => Err(Errno::INVAL),
        })
    }

    pub fn create(&mut self, path: &Path, contents: Contents, mode: u32) -> Result<usize, Errno> {
        let place = self.place(path)?;
        if self.find(path).is_ok() {
            return Err(Errno::EXIST);
        }
        let inode = self.add(contents, mode);
        self.change_names(vec![(place, Some(inode))]);
        Ok(inode)
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> Result<(), Errno> {
        let inode = self.find(from)?;
        let changes = vec![(self.place(from)?, None), (self.place(to)?, Some(inode))];
        match self.find(to) {
            Ok(replaced) if replaced == inode => return Ok(()),
            Ok(replaced) => self.unlink(replaced, self.metadata(inode).is_dir)?,
            Err(_) => {}
        }
        self.change_names(changes);
        Ok(())
    }

    pub fn remove(&mut self, path: &Path, is_dir: bool) -> Result<(), Errno> {
        let place = self.place(path)?;
        self.unlink(self.find(path)?, is_dir)?;
        self.change_names(vec![(place, None)]);
        Ok(())
    }

    /// Syncs a file's bytes, or a directory's names with the earlier changes that those depend on.
    pub fn sync(&mut self, inode: usize) {
        if let Ok(pages) = self.pages(inode) {
            return pages.sync();
        }
        let mut needed = BTreeSet::new();
        let mut due = Vec::new();
        for index in (0..self.unsynced.len()).rev() {
            if self.unsynced[index].iter().any(|(place, _)| place.0 == inode || needed.contains(place)) {
                let changes = self.unsynced.remove(index);
                needed.extend(changes.iter().map(|(place, _)| place.clone()));
                due.push(changes);
            }
        }
        due.iter().rev().for_each(|changes| self.apply(changes, |directory| &mut directory.synced));
    }

    pub fn sync_everything(&mut self) {
        (0..self.inodes.len()).for_each(|inode| self.sync(inode));
    }

    fn add(&mut self, contents: Contents, mode: u32) -> usize {
        self.inodes.push(Inode { contents, mode, is_linked: true, is_locked: false });
        self.inodes.len() - 1
    }

    fn unlink(&mut self, inode: usize, is_dir: bool) -> Result<(), Errno> {
        if !is_dir {
            self.pages(inode)?;
        } else if !self.entries(inode)?.is_empty() {
            return Err(Errno::NOTEMPTY);
        }
        self.inodes[inode].is_linked = false;
        Ok(())
    }

    fn place(&self, path: &Path) -> Result<Place, Errno> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::EXIST)?;
        let parent = self.find(parent)?;
        self.entries(parent)?;
        Ok((parent, name.to_owned()))
    }

    fn change_names(&mut self, changes: Vec<NameChange>) {
        self.apply(&changes, |directory| &mut directory.current);
        self.unsynced.push(changes);
    }

    fn apply(&mut self, changes: &[NameChange], entries: fn(&mut Directory) -> &mut Entries) {
        for ((directory, name), inode) in changes {
            let Contents::Directory(directory) = &mut self.inodes[*directory].contents else {
                unreachable!("a place is in a directory")
            };
            match inode {
                Some(inode) => entries(directory).insert(name.clone(), *inode),
                None => entries(directory).remove(name),
            };
        }
    }

    fn copy_synced(&mut self, source: &Self, inode: usize, random: &mut Option<&mut Rng>) -> usize {
        let Inode { contents, mode, .. } = &source.inodes[inode];
        let copy = self.add(Contents::Directory(Directory::default()), *mode);
        self.inodes[copy].contents = match contents {
            Contents::File(pages) => Contents::File(pages.after_power_loss(random.as_deref_mut())),
            Contents::Directory(directory) => {
                let entries = directory.synced.iter();
                let entries = entries.map(|(name, &inode)| (name.clone(), self.copy_synced(source, inode, random)));
                let entries = Entries::from_iter(entries);
                Contents::Directory(Directory { current: entries.clone(), synced: entries })
            }
        };
        copy
    }
}
