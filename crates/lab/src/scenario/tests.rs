//! The parser, on the lessons and on mistakes.

use super::{LESSONS, Question, Scenario, theory};

#[test]
fn every_lesson_has_a_title_narration_and_an_expectation() {
    for (name, text) in LESSONS {
        let lesson = Scenario::parse(text).unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(!lesson.title.is_empty() && lesson.chapters.iter().all(|chapter| !chapter.narration.is_empty()));
        assert!(lesson.chapters.iter().flat_map(|chapter| &chapter.steps).any(|step| step.text.starts_with("expect")));
    }
}

#[test]
fn every_lesson_asks_for_a_prediction_that_its_steps_check_and_links_to_its_theory() {
    for (name, text) in LESSONS {
        let lesson = Scenario::parse(text).unwrap();
        let asking: Vec<_> = lesson.chapters.iter().filter(|chapter| chapter.question.is_some()).collect();
        assert!(!asking.is_empty(), "{name}");
        assert!(asking.iter().all(|it| it.steps.iter().any(|step| step.text.starts_with("expect"))), "{name}");
        assert!(lesson.chapters[0].view.is_some(), "{name}");
        assert!(lesson.theory.as_deref().and_then(theory).is_some_and(|text| text.lines().count() > 2), "{name}");
    }
}

#[test]
fn a_link_names_one_section_of_the_manual() {
    let section = theory("replication.md#the-leader-is-cut-off-and-does-not-know").unwrap();
    assert!(section.starts_with("### The leader is cut off") && section.matches("\n#").count() == 0);
    assert!(theory("replication.md#failures").unwrap().contains(section));
    assert_eq!(["replication.md", "replication.md#nothing", "../README.md#highwater"].map(theory), [None; 3]);
}

#[test]
fn a_term_is_explained_where_the_course_first_mentions_it() {
    let new_in = |name| Scenario::lesson(name).unwrap().chapters.into_iter().flat_map(|chapter| chapter.new_terms);
    assert!(new_in(LESSONS[0].0).any(|term| term.name() == "partition"));
    let later: Vec<_> = new_in("raft-election").map(|term| term.name()).collect();
    assert!(later.contains(&"commit point") && !later.contains(&"controller"), "{later:?}");
}

#[test]
fn a_question_belongs_to_the_steps_that_follow_it() {
    let scenario = Scenario::parse("topic a\n? Who\n? leads?\n\n- 1\n+ 2\nview log\nkill 1").unwrap();
    let question = Question { text: "Who leads?".into(), choices: vec!["1".into(), "2".into()], right: 1 };
    assert_eq!(scenario.chapters.iter().map(|it| it.question.clone()).collect::<Vec<_>>(), [None, Some(question)]);
    assert_eq!(scenario.chapters[1].steps[0].text, "kill 1");
}

#[test]
fn narration_opens_a_chapter_however_the_file_was_saved() {
    let scenario = Scenario::parse("\u{feff}# note\r\ntopic a\r\n\r\n> One\r\n>  two.\r\n\tkill  1\r\n> End.").unwrap();
    let shape = |chapter: &super::Chapter| (chapter.narration.clone(), chapter.steps.first().map(|step| step.line));
    let chapters: Vec<_> = scenario.chapters.iter().map(shape).collect();
    assert_eq!(chapters, [(String::new(), Some(2)), ("One two.".into(), Some(6)), ("End.".into(), None)]);
}

#[test]
fn a_mistake_is_reported_with_its_line() {
    for (last, expected) in [
        ("dance", "\"dance\" is not a step"),
        ("brokers 5", "before the first step"),
        ("topic a", "exists already"),
        ("topic b replicas=1,4", "no broker \"4\""),
        ("topic b replicas=1,1", "twice"),
        ("topic b retention.ms=soon", "retention.ms"),
        ("alter a retenton.ms=1", "retenton.ms"),
        ("write a/0", "write TOPIC/N COUNT"),
        ("write a/1 5", "no partition a/1"),
        ("write b/0 5", "creates the topic \"b\""),
        ("write a/0 5 acks=2", "1 or all"),
        ("kill 4", "no node 4"),
        ("kill rack:east", "no rack \"east\""),
        ("kill leader:b/0", "creates the topic"),
        ("lose-reply produce --topic b", "creates the topic"),
        ("on produce --after kill 4", "no node 4"),
        ("cut client:writer controllers", "links only to brokers"),
        ("join billing ann a protocol=new", "eager, cooperative or consumer"),
        ("join billing ann a rack=east", "no rack \"east\""),
        ("expect paused ann < 5", "has not joined"),
        ("leave ann", "has not joined"),
        ("producer ann", "producer NAME TRANSACTIONAL-ID"),
        ("producer ann billing acks=1", "only timeout"),
        ("producer ann billing timeout=0s", "from 1ms to"),
        ("producer ann billing timeout=900h", "from 1ms to"),
        ("send ann a/0 1", "has not started as a producer"),
        ("commit ann", "has not started as a producer"),
        ("abort", "abort PRODUCER"),
        ("expect answer ann has x", "has not started as a producer"),
        ("expect stable-offset a/0 has 1", "is a number"),
        ("expect leader a/0 2", "expect MEASURE"),
        ("expect leader a/0 > 2", "with ="),
        ("expect readable a/0 = many", "not a number"),
        ("expect events = x", "with has"),
        ("expect write has x", "no write"),
        ("expect lost a = 0", "not been written to"),
        ("? Why", "2 to 5 answers"),
        ("? Why\n+ a\n+ b", "2 to 5 answers"),
        ("? Why\n- a\n- b\nkill 1", "2 to 5 answers"),
        ("+ Because", "below a question"),
        ("view log a", "view replicas|"),
        ("grow a 1", "from 2 to"),
        ("produce a 5 partitioner=random", "hash, sticky or round-robin"),
        ("produce a 5 linger=2m", "at most 60s"),
        ("consume g a/0 5 commit-after=6", "from 0 to 5"),
        ("expect batches = 1", "no produce"),
        ("expect records a/0 = 1", "with has"),
        ("expect joy = 1", "cannot measure"),
        ("> \u{1b}[2J", "control character"),
    ] {
        let error = Scenario::parse(&format!("title T\ntopic a\n{last}")).unwrap_err();
        assert!(error.line == 3 && error.problem.contains(expected), "{last}: {error}");
    }
    for (first, expected) in [
        ("set node.id=1", "sets node.id itself"),
        ("set num.partitions=0", "num.partitions"),
        ("set num.partitons=1", "num.partitons"),
        ("racks a,,b", "is not a rack's name"),
        ("racks a, b, c, d", "no broker is left for the rack d"),
        ("brokers 0", "from 1 to 100"),
        ("", "there is no step"),
    ] {
        let error = Scenario::parse(first).unwrap_err();
        assert!(error.line == 1 && error.problem.contains(expected), "{first}: {error}");
    }
}

#[test]
fn two_producers_may_share_a_transactional_id_but_not_a_name() {
    assert!(Scenario::parse("producer ann billing\nproducer bob billing").is_ok());
    let error = Scenario::parse("producer ann billing\nproducer ann shipping").unwrap_err();
    assert_eq!(error.to_string(), "line 2: the producer \"ann\" has started already");
}

#[test]
fn scrambled_lessons_are_parsed_or_refused_with_a_line_of_theirs() {
    let mut random = fastrand::Rng::with_seed(1);
    let lines =
        LESSONS.iter().flat_map(|(_, text)| text.lines()).filter(|line| !line.starts_with(['>', '?', '-', '+']));
    let extremes = ["-1", "2147483648", "18446744073709551616s", "=", "/", "é", "\n", ""];
    let words: Vec<_> = lines.flat_map(str::split_whitespace).chain(extremes.repeat(20)).collect();
    for (_, lesson) in LESSONS.iter().cycle().take(2000) {
        let mut text: Vec<_> = lesson.split_inclusive([' ', '\n', '=', '/']).collect();
        for _ in 0..8 {
            let at = random.usize(..text.len());
            text[at] = words[random.usize(..words.len())];
        }
        let text = text.concat();
        assert!(Scenario::parse(&text).err().is_none_or(|error| (1..=text.lines().count()).contains(&error.line)));
    }
}
