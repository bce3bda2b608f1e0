// Keeps conversations in the browser's storage. Each has its own key, so tabs do not overwrite
// each other's. Its fields are `version`, `id`, `changed`, `settings` and `turns`. It may have a
// `model`, and a turn may have `images`.

const SAVED = { prefix: "whimbrel:chat:", current: "whimbrel:current", version: 1 };

function newConversation() {
  const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
  return { version: SAVED.version, id, turns: [] };
}

// What `read` returns, or null if storage is turned off or the entry is damaged.
function readable(read) {
  try {
    return read();
  } catch {
    return null;
  }
}

function loadConversation(id) {
  const found = readable(() => JSON.parse(localStorage.getItem(SAVED.prefix + id)));
  return found?.version === SAVED.version ? found : null;
}

// The newest comes first.
function savedConversations() {
  return (readable(() => Object.keys(localStorage)) ?? [])
    .filter((key) => key.startsWith(SAVED.prefix))
    .map((key) => loadConversation(key.slice(SAVED.prefix.length)))
    .filter(Boolean)
    .sort((a, b) => b.changed - a.changed);
}

// One with no turns is removed. It throws if the storage is full or turned off.
function saveConversation(conversation) {
  const key = SAVED.prefix + conversation.id;
  if (!conversation.turns.length) localStorage.removeItem(key);
  else localStorage.setItem(key, JSON.stringify({ ...conversation, changed: Date.now() }));
}

// The conversation that this tab showed before a reload.
function currentConversation() {
  return loadConversation(readable(() => sessionStorage.getItem(SAVED.current)));
}

function markCurrent(conversation) {
  readable(() => sessionStorage.setItem(SAVED.current, conversation.id));
}
