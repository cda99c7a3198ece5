// Telling Python what happens on the device.
#pragma once
#include <string>

extern "C" int PyGILState_Ensure();
extern "C" void PyGILState_Release(int);
extern "C" void PyErr_Fetch(void **, void **, void **);
extern "C" void PyErr_Restore(void *, void *, void *);

namespace emulated {

using Listener = void (*)(const char *kind, const char *what);
inline Listener listener = nullptr;
inline bool reports_launches = false;

// Never call this while holding `state_mutex`: it takes the GIL.
inline void report(const char *kind, const std::string &what) {
  if (!listener) return;
  int gil = PyGILState_Ensure();
  // A tensor may be freed while an exception is on its way.
  void *type, *value, *trace;
  PyErr_Fetch(&type, &value, &trace);
  listener(kind, what.c_str());
  PyErr_Restore(type, value, trace);
  PyGILState_Release(gil);
}

}  // namespace emulated
