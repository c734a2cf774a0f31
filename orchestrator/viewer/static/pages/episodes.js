// Search a run's episodes.

import { useData } from "../data.js";
import { moment, number, plural } from "../format.js";
import { Ending, Loaded, Pages, Score, Select, Signed, TermChips } from "../parts/common.js";
import { Alarm, Finding } from "../parts/evidence.js";
import { change, changed, link } from "../route.js";
import { html, useEffect, useRef, useState } from "../ui.js";

const ENDINGS =
  "failed done truncated max_turns slipped context_full unrewarded timeout error dropped grader_failed outage " +
  "opponent_failed forfeited";
const FILTERS = [
  "text",
  "replies_only",
  "steps",
  "stage",
  "player",
  "term",
  "ending",
  "min_score",
  "max_score",
  "only",
];
const SORTS = [
  ["", "Newest"],
  ["step", "Oldest"],
  ...["score", "return", "advantage"].flatMap((key) => [
    [`-${key}`, `Highest ${key}`],
    [key, `Lowest ${key}`],
  ]),
];
const TYPING_PAUSE_MS = 350;

export function Episodes({ run, given }) {
  // The list does not move under a reader. It is loaded again only when asked, or while it is empty.
  const stored = run.kind === "evaluation" ? run.progress.finished : run.progress.done;
  const [seen, setSeen] = useState(stored);
  const request = useData("episodes", { ...given, seen, quick: true });
  // A long run's first page comes before its episodes have all been verified and counted.
  const uncounted = !request.loading && request.data?.total === null;
  const counted = useData(uncounted && "episodes", { ...given, seen });
  const shown = uncounted && !counted.loading ? counted : request;
  const behind = seen !== stored;
  useEffect(() => {
    if (behind && shown.data?.total === 0) setSeen(stored);
  }, [stored]);
  const [alarm, finding] = [run.alarms[given.alarm], run.findings[given.finding]];
  return html`
    ${alarm && html`<section class="card list"><${Alarm} run=${run} alarm=${alarm} linked=${false} /></section>`}
    ${
      finding && html`<section class="card list"><${Finding} run=${run} finding=${finding} linked=${false} /></section>`
    }
    <${Filters} run=${run} given=${given} />
    <${Loaded} request=${shown}>${({ total, page_size, episodes }) => html`
      <div class="heading">
        <h2 aria-live="polite">${total == null ? "Counting episodes…" : plural(total, "episode")}</h2>
        ${
          given.only &&
          html`<small>These were chosen when the alarm was raised. <a
            href=${changed({ only: null, term: alarm?.term })}>Show more from that step</a></small>`
        }
        ${
          FILTERS.some((name) => given[name]) &&
          html`<small><a href=${link("episodes", { run: run.name, held_out: given.held_out })}>Clear the filters</a>
            </small>`
        }
        <div class="controls">
          ${
            behind &&
            html`<button type="button" class="primary" onClick=${() => setSeen(stored)}>
              Load newer episodes</button>`
          }
          <${Pages} page=${given.page} total=${total} size=${page_size} />
        </div>
      </div>
      ${
        total !== 0
          ? html`<${List} run=${run} episodes=${episodes} sought=${given.text} />`
          : html`<p class="empty">No stored episode matches.</p>`
      }
      <div class="controls"><${Pages} page=${given.page} total=${total} size=${page_size} /></div>
    `}<//>`;
}

/** A field whose text goes into the URL once the typing pauses. */
function Field({ label, name, given, ...attributes }) {
  const [input, timer] = [useRef(), useRef()];
  useEffect(() => {
    if (!timer.current) input.current.value = given[name] ?? "";
  }, [given[name]]);
  useEffect(() => () => clearTimeout(timer.current), []);
  function onInput() {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => {
      timer.current = null;
      change({ [name]: input.current.value });
    }, TYPING_PAUSE_MS);
  }
  return html`<label class=${name}><span>${label}</span>
    <input ref=${input} name=${name} onInput=${onInput} ...${attributes} /></label>`;
}

function Filters({ run, given }) {
  const anyOf = (label, name, values) => html`
    <${Select} label=${label} name=${name} value=${given[name]}
      options=${[["", "Any"], ...values.map((one) => [one, one])]} />`;
  const score = { type: "number", min: 0, max: 1, step: "any", given };
  return html`<search class="card filters">
    <${Field} label="Search" name="text" given=${given} type="search" placeholder="Any text. Press / to type"
      maxlength="1000" data-key="/" />
    <${Select} label="In" name="replies_only" value=${given.replies_only}
      options=${[["", "Prompts and replies"], ["true", "Replies"]]} />
    ${
      run.kind === "run" &&
      html`<${Select} label="From" name="held_out" value=${given.held_out}
        options=${[["", "Training"], ["true", "Held-out"]]} />`
    }
    <${Select} label="Order" name="sort" value=${given.sort} options=${SORTS} />
    <hr />
    ${
      run.kind !== "evaluation" && html`<${Field} label="Steps" name="steps" given=${given} placeholder="7 or 10-20" />`
    }
    <${Field} label="Score from" name="min_score" placeholder="0" ...${score} />
    <${Field} label="Score to" name="max_score" placeholder="1" ...${score} />
    ${anyOf("Stage", "stage", run.stages)}
    ${run.players[0] && anyOf("Player", "player", run.players)}
    ${anyOf("Has the term", "term", run.terms)}
    ${anyOf("Ending", "ending", ENDINGS.split(" "))}
  </search>`;
}

function Marked({ text, sought }) {
  const start = sought ? text.toLowerCase().indexOf(sought.toLowerCase()) : -1;
  if (start < 0) return text;
  return html`${text.slice(0, start)}<mark>${text.slice(start, start + sought.length)}</mark>
    ${text.slice(start + sought.length)}`;
}

function List({ run, episodes, sought }) {
  const advantages = episodes.some((one) => one.advantage != null);
  return html`<div class="card rows episodes ${advantages ? "" : "no-advantage"}">
    <div class="episode labels" aria-hidden="true">
      <span>Episode</span><span>Prompt and reply</span><span>Terms</span><span>Score</span><span>Return</span>
        ${advantages && html`<span>Advantage</span>`}
    </div>
    ${episodes.map((one) => {
      const group = { run: run.name, at: one.at, group: one.group };
      return html`<div class="episode">
        <div class="where">
          <b>${moment(one.at, run.kind)}</b>
          <small><a href=${link("group", group)}>
            group ${one.group}</a> · #${one.replica}${one.turns !== 1 && ` · ${one.turns} turns`}</small>
          ${
            (run.stages[1] || one.player) &&
            html`<small>${[run.stages[1] && one.stage, one.player].filter(Boolean).join(" · ")}</small>`
          }
        </div>
        <a class="excerpt" href=${link("episode", { ...group, replica: one.replica })}>
          <span class="prompt"><${Marked} text=${one.prompt} sought=${sought} /></span>
          <span class="text reply">
            ${one.reply ? html`<${Marked} text=${one.reply} sought=${sought} />` : html`<small>No reply</small>`}</span>
          ${one.error && html`<span class="down"><${Marked} text=${one.error} sought=${sought} /></span>`}
        </a>
        <div class="chips"><${Ending} ...${one} /><${TermChips} terms=${one.terms} /></div>
        <div data-label="score"><${Score} value=${one.score} /></div>
        <div data-label="return">${number(one.return)}</div>
        ${advantages && html`<div data-label="advantage"><${Signed} value=${one.advantage} /></div>`}
      </div>`;
    })}
  </div>`;
}
