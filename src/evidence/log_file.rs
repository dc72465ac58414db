//! The lines of a log file, through its rotations, from where an earlier reader stopped.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use flate2::bufread::MultiGzDecoder;

use super::Bookmark;
use crate::effect::fingerprint;

/// Postfix gives a mail up after five days, so no older log can tell whose mail a later line is about.
const OLDEST: Duration = Duration::from_secs(7 * 86_400);
const POLL: Duration = Duration::from_millis(200);
/// Anything longer is no line of Postfix's, and is read in parts.
const LONGEST_LINE: u64 = 64 << 10;

/// One file of a log. It is known by its first line, which stays through renaming, copying and compression.
pub struct Volume {
    reader: Box<dyn BufRead>,
    line: Vec<u8>,
    is_whole: bool,
    /// The end of the last whole line.
    at: Bookmark,
}

impl Volume {
    pub fn new(input: impl Read + 'static) -> io::Result<Self> {
        let mut input = BufReader::new(input);
        let reader: Box<dyn BufRead> = match input.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(BufReader::new(MultiGzDecoder::new(input))),
            _ => Box::new(input),
        };
        Ok(Self { reader, line: Vec::new(), is_whole: false, at: Bookmark::default() })
    }

    /// The next whole line, and its end. A line that is still being written waits for a later call.
    pub fn line(&mut self) -> io::Result<Option<(&[u8], Bookmark)>> {
        if self.is_whole {
            self.line.clear();
        }
        let room = LONGEST_LINE - self.line.len() as u64;
        self.reader.by_ref().take(room).read_until(b'\n', &mut self.line)?;
        self.is_whole = self.line.ends_with(b"\n") || self.line.len() as u64 == LONGEST_LINE;
        if !self.is_whole {
            return Ok(None);
        }
        if self.at.place == 0 {
            self.at.volume = fingerprint(&String::from_utf8_lossy(&self.line));
        }
        self.at.place += self.line.len() as i64;
        Ok(Some((&self.line, self.at)))
    }

    /// What follows the last line break, once [`Self::line`] has found no more.
    pub fn rest(&self) -> &[u8] {
        &self.line
    }

    /// `None` while the file is missing or has no line.
    fn identify(path: &Path) -> Option<i64> {
        let mut volume = Self::new(File::open(path).ok()?).ok()?;
        Some(volume.line().ok()??.1.volume)
    }
}

/// Gives `read` every line in order, for ever, with its end if it lies past `bookmark`.
/// Earlier lines come too, since they say which mail a later one is about.
pub fn follow(
    path: &Path,
    bookmark: Option<Bookmark>,
    mut read: impl FnMut(&[u8], Option<Bookmark>) -> io::Result<()>,
) -> io::Result<()> {
    // A wrong path is an error now, and later just a rotation under way.
    Volume::new(File::open(path)?)?;
    let mut last: Option<Bookmark> = None;
    loop {
        let volumes = volumes(path)?;
        let holding =
            |at: Option<Bookmark>| volumes.iter().position(|(_, volume)| Some(*volume) == at.map(|at| at.volume));
        let first = last.map_or(0, |_| holding(last).unwrap_or(volumes.len().saturating_sub(1)));
        let marked = holding(bookmark).zip(bookmark).map(|(nth, bookmark)| (nth, bookmark.place));

        for (nth, (file, identity)) in volumes.iter().enumerate().skip(first) {
            let Ok(mut volume) = File::open(file).and_then(Volume::new) else { break };
            let mut is_rotated = file != path;
            loop {
                while let Some((line, end)) = volume.line()? {
                    if last.is_none_or(|last| last.volume != end.volume || last.place < end.place) {
                        read(line, marked.is_none_or(|marked| (nth, end.place) > marked).then_some(end))?;
                        last = Some(end);
                    }
                }
                if is_rotated {
                    break;
                }
                std::thread::sleep(POLL);
                // Once the new file has a line, the writer has left the old one, which is read to its end once more.
                is_rotated = Volume::identify(path).is_some_and(|current| current != *identity);
            }
        }
        std::thread::sleep(POLL);
    }
}

/// The log's recent files, such as `mail.log.2.gz`, `mail.log.1` and `mail.log`, oldest first, each with its identity.
fn volumes(path: &Path) -> io::Result<Vec<(PathBuf, i64)>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_rotation = |other: &str| {
        let suffix = other.strip_prefix(&*name).and_then(|rest| rest.strip_prefix(['.', '-']));
        suffix.is_some_and(|suffix| suffix.starts_with(|first: char| first.is_ascii_digit()))
    };
    let mut rotated = Vec::new();
    for entry in fs::read_dir(std::path::absolute(path)?.with_file_name(""))?.flatten() {
        let modified = entry.metadata().and_then(|file| file.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
        if is_rotation(&entry.file_name().to_string_lossy()) && modified.elapsed().unwrap_or_default() < OLDEST {
            rotated.push((modified, entry.path()));
        }
    }
    rotated.sort();
    let mut volumes: Vec<(PathBuf, i64)> = Vec::new();
    for file in rotated.into_iter().map(|(_, file)| file).chain([path.into()]) {
        // A file and its copy stand side by side while it is being rotated, and the newer one is unfinished.
        if let Some(identity) = Volume::identify(&file) {
            match volumes.iter_mut().find(|(_, other)| *other == identity) {
                Some(copy) if file == path => copy.0 = file,
                Some(_) => {}
                None => volumes.push((file, identity)),
            }
        }
    }
    Ok(volumes)
}
